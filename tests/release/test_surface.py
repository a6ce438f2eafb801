"""What a release offers keeps working."""

import pytest

from tests.release import surface


@pytest.mark.parametrize("part", sorted({fact.partition(":")[0] for fact in surface.released()} | set(surface.PARTS)))
def test_nothing_released_is_missing(project, part):
    released = {fact for fact in surface.released() if fact.startswith(f"{part}: ")}
    assert released
    missing = sorted(released - surface.facts(part, project))
    assert not missing, "\n".join(["These were released, and are gone:", *missing])


def test_the_notations_that_the_schema_calls_plain_text_are_still_read(project):
    workflow = """
        inputs: {a: text, b: file, c: optional image, d: folder, e: git}
        phases:
          - {name: draft, ask: "claude/some-model:2,codex", prompt: $a, reads: [b, c, d], in: e, timeout: 2h}
          - repeat: {min: 1, max: 2}
            until: [rate.sure >= 0.5, rate.good]
            phases:
              - name: rate
                ask: {choose_from: [claude, gemini], time: 30m}
                reads: draft
                silence: 90s
                returns:
                  good: boolean
                  size: number
                  sure: fraction
                  grade: low | high
                  faults: [{file: text}]
                  votes: ballot
    """
    assert "is valid" in project.cli("check", project.write("all.yaml", workflow)).stdout
