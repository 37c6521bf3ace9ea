"""Seeded mutations of a valid file, which its reader must accept or reject with `InputError`."""

import json
import random
import re
import warnings

from metrology_core.errors import InputError

ITERATION_COUNT = 100
SEED = 0
_TOKENS = [
    *(bytes([byte]) for byte in b",;\t\n\r \"'<>[]{}=#/\\.-~\0\xff"),
    *b"null true nan inf 1e999 -1 0 1e9 1e-99 [] {} .. &a *a \\ud800 \\u0000".split(),
    *(b"", b"9" * 400, b"\xff\xff\xff\x7f", b"\0\0\0\0", "é스".encode()),
]
_VALUES = [None, True, 0, -1, 1e300, float("nan"), 10**400, "", "a", [], [[]], [1], {}, {"a": 1}]


def _mutate_json(node, rng):
    """Returns `node` with one value replaced or deleted, to exercise the code after the parser."""
    if not (isinstance(node, dict | list) and node) or rng.random() < 0.1:
        return rng.choice(_VALUES)
    key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
    if rng.random() < 0.1:
        del node[key]
    else:
        node[key] = _mutate_json(node[key], rng)
    return node


def _mutate_bytes(content, rng):
    """Returns `content` with one span replaced, deleted or duplicated."""
    # Half of the mutations are in the first 200 bytes, which hold the header.
    start = rng.randrange(min(len(content), rng.choice([200, len(content)])) + 1)
    end = start
    replacement = rng.choice(_TOKENS)
    match rng.randrange(6):
        case 0:
            end += rng.randrange(4)
        case 1:
            end += len(replacement)
        case 2:
            end = start + 1
            replacement = rng.randbytes(1)
        case 3:
            end = rng.choice([start + rng.randrange(40), len(content)])
            replacement = b""
        case 4:
            replacement = content[start : start + rng.randrange(80)]
        case 5 if words := list(re.finditer(rb"[\w.-]+", content)):
            start, end = rng.choice(words).span()
    return content[:start] + replacement + content[end:]


def fuzz_reader(path, read_file, iteration_fraction=1.0):
    """Calls `read_file(path)` on the original and on mutations, of which some must be rejected.

    The number of mutations is `iteration_fraction * ITERATION_COUNT`.
    """
    original_content = path.read_bytes()
    rng = random.Random(SEED)
    rejected_count = 0
    read_file(path)
    for _ in range(round(iteration_fraction * ITERATION_COUNT)):
        content = original_content
        if path.suffix == ".json" and rng.random() < 0.7:
            content = json.dumps(_mutate_json(json.loads(original_content), rng)).encode()
        else:
            for _ in range(rng.choice([1, 1, 2, 4])):
                content = _mutate_bytes(content, rng)
        path.write_bytes(content)
        try:
            with warnings.catch_warnings(action="error", category=RuntimeWarning):
                read_file(path)
        except InputError:
            rejected_count += 1
        except Exception as error:
            error.add_note(f"The file's content was {content!r:.2000}")
            raise
    path.write_bytes(original_content)
    assert rejected_count
