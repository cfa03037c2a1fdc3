import asyncio

from workers.job import Job
from workers.messages import Reply, Request


def test_a_backlog_of_pieces_is_read_in_order_and_lets_others_have_the_loop():
    async def read():
        job, read = Job(Request("id", []), lambda job: None), []
        for number in range(4000):
            job.deliver(Reply(b"%d" % number, more=True))
        asyncio.get_running_loop().call_soon(read.append, "another request")
        for _ in range(4000):
            read.append(int((await job.next_reply()).body))
        return read

    order = asyncio.run(read())
    assert order.index("another request") < 100
    assert [each for each in order if each != "another request"] == list(range(4000))
