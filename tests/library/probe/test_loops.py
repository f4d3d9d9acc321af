"""What the probe reads off Lightning's loop. tests/agent/watch/test_progress_system.py has the real one."""

from types import SimpleNamespace as Has

from worker._probe.readers.loops import _of_lightning


def read(max_epochs=-1, **shown):
    batches = Has(max_steps=100, global_step=14, batch_progress=Has(current=Has(completed=7)))
    trainer = Has(_logger_connector=Has(_progress_bar_metrics=shown))
    epochs = Has(current=Has(started=1))
    return _of_lightning(
        Has(epoch_loop=batches, epoch_progress=epochs, trainer=trainer, max_epochs=max_epochs, max_batches=30)
    )


def test_steps_are_counted_as_max_steps_counts_them_unless_the_epochs_end_first():
    assert [(one["step"], one["total"]) for one in (read(), read(4), read(3))] == [(14, 100), (14, 100), (7, 30)]


def test_only_losses_that_are_plain_numbers_are_read():
    assert read(train_loss=float("nan"), accuracy=0.5, other_loss=object())["losses"] == "train_loss=nan"
