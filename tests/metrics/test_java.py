import pytest

from osic_jax.metrics.java import JavaError, run_java

PROGRESS = "Parsing reference captions\nLoading parser from serialized file ... done [0.4 sec].\n"
NO_MEMORY = "java.lang.OutOfMemoryError: Java heap space"
WRAPPED = 'Exception in thread "main" java.lang.RuntimeException: failed\n\tat a.B.c(B.java:1)\n'


@pytest.mark.parametrize(
    ("log", "cause"),
    [
        (f'{PROGRESS}Exception in thread "main" {NO_MEMORY}\n\tat a.Error.c(Error.java:1)\n', NO_MEMORY),
        (f"{PROGRESS}{WRAPPED}Caused by: {NO_MEMORY}\n\t... 3 more\n", NO_MEMORY),
        (f"{PROGRESS}Error: Could not score\nGiving up\n", "Error: Could not score"),
        (f"{PROGRESS}The disk is full\n", "The disk is full"),
    ],
)
def test_a_failure_quotes_its_cause_and_not_the_progress(log, cause, without_java):
    (without_java / "java").write_text(f"#!/bin/sh\nprintf %s '{log}' >&2\nexit 1\n")
    (without_java / "java").chmod(0o755)
    with pytest.raises(JavaError, match=f"status 1: .*{cause}$"), run_java([], 30) as java:
        java.read_rest()
