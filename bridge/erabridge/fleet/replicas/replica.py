"""What makes one bridge a replica."""

import asyncio

from erabridge.fleet.replicas.endpoints import SharedEndpoints
from erabridge.fleet.replicas.hop import Hop
from erabridge.fleet.replicas.members import NEWS_TAKES, Members
from erabridge.fleet.rollout import Rollout
from erabridge.front.desk import Desk
from erabridge.state.keeper import Keeper


class Replica:
    def __init__(self, store_url: str, listening_on: tuple[str, int], keeper: Keeper) -> None:
        self.members, self._keeper = Members(store_url, listening_on, keeper), keeper
        self._hop = Hop(self.members, keeper.lasting)

    def endpoints(self, desk: Desk, rollout: Rollout) -> SharedEndpoints:
        return SharedEndpoints(desk, rollout, self.members, self._hop, self._keeper.store())

    async def hand_over(self, drain: float) -> None:
        """Stay until the others know that this one has left, and the calls that it carries for them have ended."""
        if self.members.others:
            await asyncio.gather(asyncio.sleep(NEWS_TAKES), self._hop.drain(drain))

    async def close(self) -> None:
        """Only once the port is closed, since until then it passes requests on."""
        await self._hop.close()
        await self.members.close()
