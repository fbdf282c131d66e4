"""What makes one bridge a replica."""

from erabridge.fleet.replicas.endpoints import SharedEndpoints
from erabridge.fleet.replicas.hop import Hop
from erabridge.fleet.replicas.members import Members
from erabridge.fleet.rollout import Rollout
from erabridge.front.desk import Desk
from erabridge.state.keeper import Keeper


class Replica:
    def __init__(self, store_url: str, listening_on: tuple[str, int], keeper: Keeper) -> None:
        self.members, self._keeper = Members(store_url, listening_on, keeper), keeper
        self._hop = Hop(self.members, keeper.lasting)

    def endpoints(self, desk: Desk, rollout: Rollout) -> SharedEndpoints:
        return SharedEndpoints(desk, rollout, self.members, self._hop, self._keeper.store())

    async def close(self) -> None:
        await self._hop.close()
        await self.members.close()
