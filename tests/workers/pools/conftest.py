from tests.workers.pools.fakes import rig as rig
