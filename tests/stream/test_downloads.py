import asyncio

from orchestrator.stream.downloads import Downloads


def running_after_each_end(windows):
    """Shards ask in this order. The one that began first ends first."""

    async def scenario():
        downloads, running, seen = Downloads(), [], []

        async def download(window):
            async with downloads.turn(window):
                running.append((window, ended := asyncio.Event()))
                await ended.wait()

        tasks = [asyncio.create_task(download(window)) for window in windows]
        for _ in tasks:
            for _ in range(3):
                await asyncio.sleep(0)
            seen.append([window for window, _ in running])
            running.pop(0)[1].set()
        return seen

    return asyncio.run(scenario())


def test_the_nearest_windows_shards_come_eight_at_once():
    assert [len(running) for running in running_after_each_end([1] * 10)] == [8, 8, 8, 7, 6, 5, 4, 3, 2, 1]


def test_a_later_window_only_keeps_the_link_busy_until_it_is_the_nearest():
    seen = ["".join(map(str, running)) for running in running_after_each_end([1] * 5 + [3] + [2] * 5)]
    assert seen == ["11111", "1111", "111", "11", "12", "22222", "2222", "222", "22", "23", "3"]


def test_a_shard_that_is_needed_now_does_not_wait_for_those_that_are_read_ahead():
    assert running_after_each_end([1, 2, 2, 2, 2, 0])[0] == [1, 2, 0]
