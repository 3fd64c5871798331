"""What the gateway of `ingot serve` needs of its replicas, without Ray."""

import asyncio

from ingot._integrations.serve.runner import Runner


class Replicas:
    def __init__(self, source):
        self.runner, self.is_stuck = Runner(source, None), False

    async def infer(self, inputs, outputs):
        while self.is_stuck:
            await asyncio.sleep(0)
        return self.runner.run([inputs])[0]

    async def are_ready(self):
        return not self.is_stuck
