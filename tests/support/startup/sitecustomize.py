"""Runs as each Python of the tests starts. It saves work that decides nothing, and imports no library."""

import atexit
import gc
import sys
from importlib.machinery import PathFinder

# The collector would walk all of torch's objects several times as it is imported, and again at exit.
gc.set_threshold(50_000)
atexit.register(gc.freeze)


def quicken(interpreter):
    """Triton's interpreter spends over half its time on two things that change no result."""
    import dataclasses

    # It works out whether each integer operation overflows, and then ignores the answer, as `debug` is off.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)

    # It patches the language again at each call of a device function. Once in a launch, for each module, will do.
    function = interpreter.InterpretedFunction
    launch, first_call, patched = function.run, function.__call__, set()

    def run(self, *arguments, **options):
        try:
            return launch(self, *arguments, **options)
        finally:
            patched.clear()

    def call(self, *arguments, **options):
        if self.fn.__module__ in patched:
            return self.rewrite()(*arguments, **options)
        patched.add(self.fn.__module__)
        return first_call(self, *arguments, **options)

    function.run, function.__call__ = run, call


class InterpreterFinder:
    def find_spec(self, name, path, target=None):
        if name != "triton.runtime.interpreter":
            return None
        spec = PathFinder.find_spec(name, path)
        load = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (load(module), quicken(module))
        return spec


sys.meta_path.insert(0, InterpreterFinder())
