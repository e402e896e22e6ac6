"""A tool for `temper train --method grpo --tools calculator.py`."""

import re


def calculator(expression: str) -> int:
    """Adds whole numbers.

    Args:
        expression: A sum, such as 12 + 30 - 5.
    """
    # The model wrote this text, so it is parsed, and never given to eval().
    text = expression.replace(" ", "")
    if not re.fullmatch(r"-?\d+([-+]\d+)*", text):
        raise ValueError("give whole numbers, with + or - between them")
    return sum(int(term) for term in re.findall(r"[-+]?\d+", text))
