import pytest

import jcomposer
from jcomposer import JComposerError, functional as CF
from tests.support import tiny


def test_it_is_the_key_under_its_old_name():
    config = tiny(schedulers={"multistep": {"milestones": ["1ep"]}})
    by_method = jcomposer.train(config, methods=[{"scale_schedule": {"ratio": 0.6}}])
    assert by_method.history == jcomposer.train(config, scale_schedule_ratio=0.6).history
    assert [rate for _, rate in by_method.history["lr"]] == pytest.approx([0.1] * 3 + [0.01] * 3)
    assert CF.scale_schedule("2ep", 0.6, batches_per_epoch=5) == 6
    assert CF.scale_scheduler(lambda step: step, 0.5)(3) == 6


def test_both_at_once_are_refused():
    with pytest.raises(JComposerError, match="both set"):
        jcomposer.train(tiny(methods=[{"scale_schedule": {"ratio": 0.5}}], scale_schedule_ratio=0.5))
