import unittest

from plugin import Backoff
from trainer_sdk import Evaluation, Figure, Group, testing


def opened() -> Backoff:
    scheduler = Backoff(factor=0.5)
    scheduler.open([Group("default", rate=1.0)])
    return scheduler


def rate_after(scheduler: Backoff, loss: float) -> float:
    scheduler.observe(Evaluation(step=10, epoch=1, figures=[Figure("loss", loss, "when_lower")]))
    return scheduler.decide(testing.progress(10))[0]


class BackoffTest(unittest.TestCase):
    def test_the_learning_rate_falls_unless_the_loss_is_a_new_best(self) -> None:
        scheduler = opened()
        rates = [rate_after(scheduler, loss) for loss in (3.0, 2.0, 2.5, 2.0, 1.0)]
        self.assertEqual(rates, [1.0, 1.0, 0.5, 0.25, 0.25])

    def test_a_restored_scheduler_carries_on(self) -> None:
        first, second = opened(), opened()
        rate_after(first, 2.0)
        rate_after(first, 3.0)
        second.restore(first.save())
        self.assertEqual(rate_after(second, 2.5), 0.25)
