import numpy as np
import pytest

import jcomposer
from jcomposer import DivergenceError
from tests.support import StopAt, assert_close, points, tiny


def job(spoilt, **settings):
    """Ten steps in order, in which those that `spoilt` names have their inputs multiplied."""
    data = points(80)
    for step, factor in spoilt.items():
        data["x"][8 * (step - 1) : 8 * step] *= factor
    methods = [{"skip_bad_steps": settings}]
    return tiny(train_dataset=data | {"shuffle": False}, max_duration="1ep", log_interval="4ba", methods=methods)


def test_skipped_steps_are_told_and_leave_the_run_as_if_their_batches_were_not_there(capsys):
    result = jcomposer.train(job({2: np.nan, 7: 1e3}, spike_factor=10, warmup_steps=3))
    told = [line for line in capsys.readouterr().err.splitlines() if line.startswith("Skipped")]
    assert told == ["Skipped step 2: loss/train/total was not finite.", "Skipped step 7: the gradient's norm spiked."]
    assert result.history["skip_bad_steps/skipped"] == [(4, 1), (8, 2), (10, 2)]
    sound = {name: np.delete(x, np.r_[8:16, 48:56], 0) for name, x in points(80).items()}
    without = jcomposer.train(tiny(train_dataset=sound | {"shuffle": False}, max_duration="1ep"))
    assert_close(result.state.params, without.state.params)


def test_the_bound_holds_across_a_resume():
    config = job({2: np.inf, 6: np.inf}, max_skips=1) | {"run_name": "bounded", "save_interval": "1ep"}
    jcomposer.train(config, callbacks=[StopAt(3)])
    with pytest.raises(DivergenceError, match="At step 6, .* Raise max_skips"):
        jcomposer.train(config)
