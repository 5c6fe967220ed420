import asyncio
import inspect

import pytest

from grpokit_profiling import Profiler, current_profiler, profiling_context, profiling_decorator


class Base:
    def __init__(self, profiler):
        self.profiler = profiler

    @profiling_decorator
    def method(self, value, *, extra=0):
        """Adds."""
        return value + extra

    @profiling_decorator
    async def coroutine(self):
        return "done"

    @profiling_decorator
    @classmethod
    def build(cls):
        return cls

    @profiling_decorator
    @staticmethod
    def static(value):
        return value


class Trainer(Base):
    pass


def test_an_owner_names_the_span_and_receives_it():
    trainer = Trainer(Profiler())
    with Profiler().activate() as bystander:
        assert trainer.method(1, extra=2) == 3
        assert asyncio.run(trainer.coroutine()) == "done"
        with profiling_context(trainer, "block"), profiling_context(trainer=trainer, name="keywords"):
            pass
    assert set(trainer.profiler.collect()) == {f"Trainer.{n}" for n in ("method", "coroutine", "block", "keywords")}
    assert bystander.collect() == {}


def test_other_spans_go_to_the_active_profiler():
    with Profiler().activate() as profiler:
        trainer = Trainer(profiler="another library's")
        assert (trainer.method(1), trainer.build(), trainer.static(5)) == (1, Trainer, 5)
        assert profiling_decorator(max)(1, 2) == 2
        with profiling_context("block"), profiling_context(name="keyword"):
            pass
    assert set(profiler.collect()) == {"Trainer.method", "Trainer.build", "static", "max", "block", "keyword"}


def test_the_default_profiler_returns_after_an_exception():
    default = current_profiler()
    with pytest.raises(KeyError), Profiler().activate():
        raise KeyError
    with profiling_context("loose"):
        pass
    assert "loose" in default.collect()


def test_async_callables_are_timed_until_they_finish(host):
    async def function():
        await asyncio.sleep(0)
        host.work(2)

    class Judge:
        async def __call__(self):
            await function()

    with Profiler().activate() as profiler:
        for timed in (profiling_decorator(function), profiling_decorator(Judge())):
            assert inspect.iscoroutinefunction(timed)
            asyncio.run(timed())
    assert profiler.collect() == {"function": 2, "Judge": 2}


def test_options_reach_the_span(device):
    @profiling_decorator(memory=True, gpu=False)
    def allocate():
        device.allocate(8)

    with Profiler().activate() as profiler:
        allocate()
    assert profiler.peak_memory() == {"allocate": 8}
    assert device.events_recorded == 0


def test_the_function_keeps_its_face():
    assert (Base.method.__name__, Base.method.__doc__) == ("method", "Adds.")
    assert list(inspect.signature(Base.method).parameters) == ["self", "value", "extra"]


def test_misuse_names_the_fix():
    def rows():
        yield

    with pytest.raises(TypeError, match="rows is a generator"):
        profiling_decorator(rows)
    with pytest.raises(TypeError, match="use profiling_context"):
        profiling_decorator("name")
    with pytest.raises(TypeError, match="needs a string for a name"):
        profiling_context(Trainer(None))
