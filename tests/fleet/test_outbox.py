import asyncio

from headway.core.errors import InvalidRequest
from headway.fleet.outbox import Outboxes


def test_an_order_that_ends_before_its_feed_arrives_loses_no_news():
    refusal = InvalidRequest("no")

    async def run():
        outboxes = Outboxes(None)

        async def order():
            async with outboxes.posting("link", 7) as post:
                post(refusal, True)

        ordered = asyncio.create_task(order())
        await asyncio.sleep(0.01)
        feed = outboxes.feed("link")
        message = await anext(feed, None)
        await ordered
        await feed.aclose()
        return message

    assert asyncio.run(run()) == [(7, refusal)]
