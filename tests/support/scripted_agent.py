"""`headway`, with a model that reads notes.txt with an agent's shell and repeats what it got."""

import json
import re

from headway.cli import main, serve
from tests.support.servers import Gate

_SHELLS = {"exec_command": {"cmd": "cat notes.txt"}, "bash": {"command": "cat notes.txt"}}


def reply_to(prompt):
    if found := re.search(r"launch code is (\w+)", prompt):
        return f"It is {found[1]}."
    name = next(name for name in _SHELLS if re.search(rf"name.: .{name}.,", prompt))
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': _SHELLS[name]})}\n</tool_call>"


def load_scripted(*arguments, load=serve.load_any_model):
    model = load(*arguments)
    tokenizer = model.tokenizer

    class Scripted(Gate):
        def run(self, step):
            prompt = model.engine.current_step.plan[0][0].request.prompt.tolist()
            said = tokenizer.encode(reply_to(tokenizer.decode(prompt)), False)
            self.script = [*said, min(model.defaults.end_ids)]
            return super().run(step)

    model.engine.executor = Scripted(model.engine)
    return model


if __name__ == "__main__":
    serve.load_any_model = load_scripted
    main.main()
