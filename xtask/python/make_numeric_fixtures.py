#!/usr/bin/env python3
"""Writes math-verify's verdicts on pairs of answers, which the `numeric` reward is held to.

It needs `pip install math-verify`, and nothing else of the Python stack.
"""

import json
from importlib.metadata import version
from pathlib import Path

from math_verify import parse, verify

OUT = Path(__file__).resolve().parents[2] / "crates/objectives/tests/math_verify.json"
REFERENCES = r"""
\frac{3}{2} ; \frac{1}{2} ; -\frac{3}{2} ; 2 ; 3 ; -3 ; 1.5 ; 0.5 ; 3/2 ; 50 ; 50\% ; 12.5\% ; 12.5 ; 0.125
1250 ; 1,250 ; 250 ; 1250.75 ; \frac{1}{3} ; 0.33 ; 2\sqrt{3} ; \sqrt{3} ; \frac{\pi}{2} ; 1024 ; 0 ; 0.002
(2, 3) ; x^2+3 ; 12345678901234567890 ; 1000000
"""
COMPLETIONS = r"""
\frac{3}{2} ; $\dfrac{6}{4}$ ; \boxed{\frac32} ; \boxed{\tfrac{1}{2}} ; 3/2 ; So x = 3/2.
It is -3/2 in the end. ; \boxed{-\frac{3}{2}} ; \boxed{\frac{-3}{2}} ; \boxed{1\frac{1}{2}} ; \boxed{x = 1.5}
1.50 ; It comes to 0.5 litres. ; \boxed{.5} ; \boxed{2} ; \boxed{3}, after 2 tries. ; First 2, and then 3.
It fell to -3 degrees. ; \boxed{-3} ; \boxed{+3} ; The answer is 3. I checked it 2 times. ; Answer: 1 + 1 = 2
**3** ; \( 3 \) ; \[ \frac{9}{3} \] ; 2.0 ; 0 ; -0 ; 50% ; \boxed{50\%} ; That is 50 percent. ; 12.5%
\boxed{12.5\%} ; 50 ; 0.125 ; \boxed{\frac{1}{8}} ; She has 1,250 left. ; \boxed{1,250} ; \boxed{1{,}250}
\boxed{1,\!250} ; It costs $1,250.75 in all. ; \boxed{\$1250} ; About 1 250 people came. ; 1,000,000
\boxed{10^6} ; \boxed{2^{10}} ; \boxed{2 \times 10^{-3}} ; 0.333333 ; 0.3333 ; 0.33 ; 1/3 ; \boxed{\sqrt{12}}
$2\sqrt3$ ; \boxed{\sqrt{3}} ; \boxed{\sqrt{4}} ; \boxed{\sqrt[3]{27}} ; \boxed{\frac{\pi}{2}} ; \boxed{\pi/2}
\boxed{3\pi} ; \boxed{3 \text{ cm}} ; \boxed{50^\circ} ; \boxed{\text{3}} ; \boxed{1 + 2} ; \boxed{(2,3)}
\boxed{\left(3, 2\right)} ; \boxed{x^2 + 3} ; So it is $x^2 + 3$. ; \boxed{3x} ; 12345678901234567890
12345678901234567891 ; I do not know. ; \boxed{\frac{3}{0}}
"""


def items(table: str) -> list[str]:
    return [item for line in table.strip().splitlines() for item in line.split(" ; ")]


def main() -> None:
    references = {text: parse(f"${text}$") for text in items(REFERENCES)}
    equal = {}
    for completion in items(COMPLETIONS):
        answer = parse(completion)
        equal[completion] = [text for text, reference in references.items() if verify(reference, answer)]
    result = {"math_verify": version("math-verify"), "references": list(references), "equal": equal}
    OUT.write_text(json.dumps(result, indent=1) + "\n")


if __name__ == "__main__":
    main()
