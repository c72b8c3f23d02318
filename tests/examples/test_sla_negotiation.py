from tests.examples.running import run_example


def test_each_counter_and_a_contract_are_taken():
    output = run_example("sla_negotiation.py")
    for text in [
        "of 12 refused",
        "slot-seconds",
        "relaxed deadline: agreed to",
        "reduced concurrency: all 40 done",
        "evictable: 1 of 2 evicted",
        "contract: a burst of 4",
    ]:
        assert text in output
