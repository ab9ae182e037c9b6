from ppo.utils.backoff import Backoff


def turns(backoff, outcomes):
    """A dot for each turn that is skipped."""
    seen = ""
    for outcome in outcomes:
        while backoff.skips_turn():
            seen += "."
        backoff.note(outcome == "+")
        seen += outcome
    return seen


def test_failures_in_a_row_cost_ever_more_turns_up_to_the_limit():
    assert turns(Backoff(5), "------") == "--.-...-.....-.....-"


def test_successes_make_it_forget():
    assert turns(Backoff(5), "-+-+---+++-+") == "-+-+--.-...+++-+"
