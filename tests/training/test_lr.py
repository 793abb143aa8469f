import io

import pytest
import torch

from stepfeed import schedules
from stepfeed.torch import ScheduleLR, set_lr


def optimizer_with(*rates):
    return torch.optim.SGD([{"params": torch.ones(1).requires_grad_(), "lr": lr} for lr in rates])


def rates_of(optimizer):
    return [float(group["lr"]) for group in optimizer.param_groups]


def test_a_scheduler_follows_its_schedule_and_resumes_under_another():
    schedule = schedules.from_dict({"start_lr": 0.1, "stop_lr": 0.001, "warmup_steps": 2}, steps=9)
    optimizer = optimizer_with(1, 2)
    scheduler = ScheduleLR(optimizer, schedule)
    for step in range(5):
        assert rates_of(optimizer) == pytest.approx([schedule(step), 2 * schedule(step)])
        optimizer.step()
        scheduler.step()
    torch.save([optimizer.state_dict(), scheduler.state_dict()], file := io.BytesIO())

    optimizer = optimizer_with(1, 1)
    scheduler = ScheduleLR(optimizer, lambda step: step / 10)
    optimizer_state, scheduler_state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    optimizer.load_state_dict(optimizer_state)
    scheduler.load_state_dict(scheduler_state)
    assert rates_of(optimizer) == scheduler.get_last_lr() == [0.5, 1.0]


def test_a_schedule_over_tokens_is_refused():
    with pytest.raises(ValueError, match="counts steps"):
        ScheduleLR(optimizer_with(1), schedules.on_tokens(lambda tokens: 1.0))


@pytest.mark.parametrize(("built_with", "expected"), [((0, 4, 2), [0, 1, 0.5]), ((0, 0), [1, 1])])
def test_a_group_built_with_zero_stays_frozen_unless_all_were(built_with, expected):
    set_lr(optimizer := optimizer_with(*built_with), 1.0)
    assert rates_of(optimizer) == expected


def test_a_tensor_rate_is_changed_in_place():
    optimizer = optimizer_with(torch.tensor(1.0), torch.tensor(2.0))
    held = optimizer.param_groups[1]["lr"]
    for lr in (0.5, 0.25):
        set_lr(optimizer, lr)
    assert held.item() == 0.5
