"""A reward in Python: `temper train --method grpo --reward-command 'python3 short_and_right.py' ...`"""

import json
import sys


def score(completion: str, answer: str) -> float:
    return float(answer in completion) - 0.001 * len(completion)


# One line comes in for each batch, and one list of scores must go out.
for line in sys.stdin:
    print(
        json.dumps([score(one["completion"], str(one["columns"]["answer"])) for one in json.loads(line)]),
        flush=True,
    )
