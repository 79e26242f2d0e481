"""The contract, which every store must keep."""

import asyncio
import math
import random
import subprocess
import time

import pytest
from msgspec.structs import replace

from gateway.core.errors import StoreUnavailable
from gateway.core.records import RAN, CallEvent, GatewayEvent, Outcome
from gateway.store.base import MOST_MEMBERS, Change, Document, Increment, Member, Search, Spending, Usage
from gateway.store.records import unpack
from gateway.store.retention import Retention, forget
from gateway.store.seals import Sealer
from tests.support.postgres import program
from tests.support.stores import SIGNER, entry, hanging, kind_of, opened, short_deadline, until_back

EVERY_BYTE = bytes(range(256))
AWKWARD = ["", "a", "A", "a b", "a}:doc:b", "*", "[a]", "%61", "a\0b", "a\1\3b", "a\nb", "' OR 1 --", "é😀"]


async def values(store, owner, *keys):
    return [document and document.value for document in await store.read(owner, keys)]


def today(store):
    return int(store.now() // 86400)


async def test_a_document_is_read_as_it_was_committed(store):
    version = await store.commit("ada", [Change("a", EVERY_BYTE, 60), Change("b", b"", 60)])
    assert await store.read("ada", ["a", "missing", "b"]) == [
        Document("ada", "a", EVERY_BYTE, version),
        None,
        Document("ada", "b", b"", version),
    ]


async def test_a_commit_needs_the_version_that_it_expects(store):
    first = await store.commit("ada", [Change("a", b"1", 60, expect=None)])
    assert await store.commit("ada", [Change("a", b"2", 60, expect=None)]) is None
    second = await store.commit("ada", [Change("a", b"3", 60, expect=first)])
    assert await store.commit("ada", [Change("a", None, expect=first)]) is None
    assert await values(store, "ada", "a") == [b"3"]
    assert await store.commit("ada", [Change("a", None, expect=second)])
    assert await store.commit("ada", [Change("a", b"4", 60, expect=second)]) is None


async def test_a_commit_that_fails_leaves_nothing(store):
    changes = [Change("a", b"1", 60, due=0), Change("b", b"2", 60, expect="other")]
    assert await store.commit("ada", changes, [entry()]) is None
    assert await values(store, "ada", "a", "b") == [None, None]
    assert await store.search(Search()) == await store.due(math.inf) == []


async def test_one_of_many_claims_from_several_workers_wins(store, url):
    async with opened(url) as other:
        for key in "abcde":
            claim = [Change(key, b"mine", 60, expect=None)]
            versions = await asyncio.gather(*(each.commit("ada", claim) for each in [store, other] * 50))
            assert list(filter(None, versions)) == [(await other.read("ada", [key]))[0].version]


async def test_a_document_that_has_expired_is_gone_in_every_way(store, clock):
    await store.commit("ada", [Change("a", b"1", 60, due=0, public=True), Change("b", b"2", 600, due=1)])
    clock.advance(61)
    assert await values(store, "ada", "a") == [None]
    assert await store.find("a") is None
    assert await store.commit("grace", [Change("a", b"3", 60, public=True)])
    assert [document.key for document in await store.due(math.inf, limit=1)] == ["b"]
    assert await store.commit("ada", [Change("a", b"4", 60, expect=None)])
    assert (await store.find("a")).owner == "grace"


async def test_a_public_key_has_one_owner_until_it_is_given_up(store):
    await store.commit("grace", [Change("a", b"private", 60)])
    assert await store.find("a") is None
    await store.commit("ada", [Change("a", b"1", 60, public=True)])
    assert await store.commit("grace", [Change("a", b"2", 60, public=True)]) is None
    await store.commit("grace", [Change("a", None)])
    assert (await store.find("a")).value == b"1"
    await store.commit("ada", [Change("a", b"3", 60)])
    assert await store.find("a") is None
    assert await store.commit("grace", [Change("a", b"4", 60, public=True)])


async def test_due_lists_the_unfinished_documents_soonest_first(store):
    async def due(*arguments, **filters):
        return "".join(document.key for document in await store.due(*arguments, **filters))

    now = store.now()
    await store.commit("ada", [Change(key, b"", 60, due=now + n) for n, key in enumerate("dcba")])
    await store.commit("grace", [Change("g", b"", 60, due=now + 0.5), Change("never", b"", 60)])
    assert await due(now + 1) == "dgc"
    assert await due(math.inf, limit=2) == "dg"
    await store.commit(
        "ada", [Change("d", b"finished", 60), Change("c", None), Change("b", b"", 60, due=now + 9)]
    )
    assert await due(math.inf) == "gab"
    assert await due(math.inf, owner="ada") == "ab"


async def test_a_queue_lists_its_documents_by_time_and_key_from_any_place(store, clock):
    async def keys(**options):
        return "".join(each.document.key for each in await store.queue("q", **options))

    at = store.now()
    await store.commit("grace", [Change(key, b"", 600, queues={"q": at, "other": 0}) for key in "bd"])
    await store.commit("ada", [Change(key, b"", 600, queues={"q": at}) for key in "ca"])
    await store.commit("ada", [Change("z", b"", 60, queues={"q": at - 1})])
    assert (await keys(), await store.queue_length("q")) == ("zabcd", 5)
    assert (await keys(after=(at, "a"), limit=2), await keys(after=(at, "bb"))) == ("bc", "cd")
    assert [each.at for each in await store.queue("q", limit=2)] == [at - 1, at]
    await store.commit("grace", [Change("b", None), Change("d", b"", 600, queues={"q": 0})])
    await store.commit("ada", [Change("c", b"", 600)])
    clock.advance(61)
    assert (await keys(limit=2), await store.queue("other")) == ("da", [])


async def test_a_commit_of_any_worker_wakes_those_who_wait_and_no_others(store, url):
    async def still_waiting(key, version):
        """The first wait of a worker may return early."""
        while (
            await asyncio.wait([task := asyncio.create_task(store.wait("ada", key, version))], timeout=0.4)
        )[0]:
            pass
        return task

    async with opened(url) as other, asyncio.timeout(30):
        bystander = await still_waiting("b", await store.commit("ada", [Change("b", b"", 60)]))
        for committer, change in (store, Change("a", b"2", 60)), (other, Change("a", None)):
            version = await store.commit("ada", [Change("a", b"1", 60)])
            waiting = await still_waiting("a", version)
            await committer.commit("ada", [change])
            await waiting
            await store.wait("ada", "a", version)
        assert not bystander.done()
        bystander.cancel()


async def test_a_set_keeps_its_newest_members_until_each_expires(store, clock):
    for n in range(MOST_MEMBERS + 2):
        await store.remember(Member("ada", "set", str(n), b"%d" % n, 60))
    await store.remember(Member("ada", "set", "5", EVERY_BYTE, 600))
    kept = [b"%d" % n for n in range(2, MOST_MEMBERS + 2) if n != 5]
    assert await store.recall("ada", ["set", "set"]) == {"set": [*kept, EVERY_BYTE]}
    clock.advance(61)
    assert await store.recall("ada", ["set"]) == {"set": [EVERY_BYTE]}
    clock.advance(600)
    assert await store.recall("ada", ["set"]) == await store.recall("ada", []) == {}


async def test_another_worker_recalls_a_few_sets_among_thousands_of_keys(store, url):
    keys = [str(n) for n in range(10_000)]
    known = keys[::999]
    await asyncio.gather(*(store.remember(Member("ada", key, "id", key.encode(), 60)) for key in known))
    async with opened(url) as other:
        assert await other.recall("ada", keys) == {key: [key.encode()] for key in known}


async def test_a_search_finds_what_a_plain_filter_would(store):
    chance, now = random.Random(1), store.now()
    users, tools, rules = ["ada", "ada b", "grace"], ["a", "a b", "ab", "*", ""], ["", "r", "r r"]
    conversations, texts = ["", "c", "c" * 5000], [1042, 31042, "Order\n1042!", "order", "Größe", "東京都"]
    matches = {"1042": [1042, "Order\n1042!"], "1042 ORDER": ["Order\n1042!"], "GRÖSSE": ["Größe"]}
    matches |= {"東京": ["東京都"], "key": [], "%": []}
    times = [now - n / 7 for n in range(60)]
    entries = [
        entry(
            chance.choice(users),
            at=chance.choice(times),
            tool=chance.choice(tools),
            rule=chance.choice(rules),
            outcome=chance.choice(list(Outcome)),
            conversation=chance.choice(conversations),
            arguments={"key": [chance.choice(texts)]},
            events=(CallEvent("answered", now, rule=chance.choice(rules), by=chance.choice(users)),),
        )
        for _ in range(600)
    ]
    await store.record(entries)
    entries.sort(key=lambda each: (each.at, each.id), reverse=True)
    options = {
        "user": users,
        "tool": [*tools, "none"],
        "rule": rules[1:],
        "id": [entries[0].id, "none"],
        "approver": users,
        "conversation": conversations,
        "text": list(matches),
        "outcomes": [RAN, frozenset({Outcome.UNKNOWN}), frozenset()],
        "since": times,
        "until": [*times, math.inf],
        "before": [(each.at, each.id) for each in entries],
    }
    for _ in range(300):
        chosen = {name: chance.choice(some) for name, some in options.items() if chance.random() < 0.2}
        search = Search(limit=chance.choice([1, 7, 100]), **chosen)
        expected = [
            each
            for each in entries
            if search.user in (None, each.user.id)
            and search.tool in (None, each.tool)
            and search.rule in (None, each.rule, each.events[0].rule)
            and search.id in (None, each.id)
            and search.approver in (None, each.events[0].by)
            and search.conversation in (None, each.conversation)
            and each.arguments["key"][0] in matches.get(search.text, texts)
            and each.outcome in chosen.get("outcomes", set(Outcome))
            and chosen.get("since", 0) <= each.at < chosen.get("until", math.inf)
            and (each.at, each.id) < chosen.get("before", (math.inf,))
        ]
        assert await store.search(search) == expected[: search.limit], search
        assert await store.count_entries(search) == len(expected[: search.limit]), search


async def test_a_late_batch_does_not_replace_a_committed_entry(store):
    held = entry(outcome=Outcome.PENDING, rule="ask")
    skipped = replace(held, outcome=Outcome.SKIPPED)
    started = replace(held, outcome=Outcome.UNKNOWN, ended=None, rule="")
    done = replace(held, outcome=Outcome.OK)
    await store.record([held, skipped])
    assert await store.search(Search()) == [skipped]
    await store.commit("ada", [], [started])
    await store.record([held, skipped])
    assert await store.search(Search()) == [started]
    await store.commit("ada", [], [done])
    assert await store.search(Search()) == await store.search(Search(user="ada", rule="ask")) == [done]
    assert await store.search(Search(outcomes=frozenset(Outcome) - {Outcome.OK})) == []


async def test_an_entry_has_the_events_of_all_its_records_once(store):
    made, started, ended = (CallEvent(kind, store.now()) for kind in ("made", "started", "ended"))
    read, write = entry(at=store.now() - 1), entry()
    reload = GatewayEvent("reloaded", store.now(), "1")
    batch = [replace(read, events=(made, started)), reload, replace(read, events=(made, started, ended))]
    await store.record(batch)
    await store.record(batch)
    await store.commit("ada", [], [replace(write, outcome=Outcome.UNKNOWN, events=(made, started))])
    await store.commit("ada", [], [replace(write, events=(ended,))])
    whole = [replace(each, events=(made, started, ended)) for each in (write, read)]
    assert await store.search(Search()) == whole
    assert len(await store.records(0)) == 5
    [row] = await store.gateway_events(None, 10)
    assert (unpack(row.body).event, await store.gateway_events(row.number, 10)) == (reload, [])


async def test_a_counter_starts_again_when_its_period_ends(store, clock):
    increment = Increment("ada", "requests", 60, 2)
    (first,) = await store.count([increment])
    clock.advance(30)
    second, other = await store.count([increment, replace(increment, owner="grace")])
    assert (first.total, second.total, other.total, second.resets) == (2, 4, 2, first.resets)
    clock.advance(31)
    (third,) = await store.count([increment])
    assert third.total == 2
    assert third.resets >= first.resets + 61


async def test_spending_that_is_sent_twice_counts_once(store):
    day = today(store)
    used = Usage(day, "ada", "assistant", 1, 100, 10, 5, 0.25)
    batch = Spending("one", 1, [Increment("ada", "tokens", 60, 110)], [used])
    for each in (batch, batch, replace(batch, number=2), batch, replace(batch, writer="two")):
        await store.spend(each)
    assert await store.usage(day, day) == [Usage(day, "ada", "assistant", 3, 300, 30, 15, 0.75)]
    assert await store.usage(day, day, "grace") == await store.usage(0, day - 1) == []
    assert (await store.count([Increment("ada", "tokens", 60, 0)]))[0].total == 330


async def fill(store, owner):
    mark = owner.encode()
    await store.commit(
        owner, [Change("k", mark, 60, due=0, queues={"q": 1}), Change(f"p{owner}", mark, 60, public=True)]
    )
    await store.remember(Member(owner, "k", "id", mark, 60))
    await store.record([entry(owner, tool=owner, rule=f"r{owner}")])
    await store.spend(
        Spending(mark.hex()[::-1], 1, [Increment(owner, "n", 60, 7)], [Usage(today(store), owner, "m", 1)])
    )


async def holdings(store, owner):
    return [
        [document.value for document in await store.read(owner, ["k"]) if document],
        [document.value for document in [await store.find(f"p{owner}")] if document],
        [document.value for document in await store.due(math.inf, owner=owner)],
        [document.value for document in await store.due(math.inf) if document.owner == owner],
        [each.document.value for each in await store.queue("q") if each.document.owner == owner],
        (await store.recall(owner, ["k"])).get("k", []),
        [each.user.id.encode() for each in await store.search(Search(user=owner))],
        [each.user.id.encode() for each in await store.search(Search(tool=owner, rule=f"r{owner}"))],
        [each.user.encode() for each in await store.usage(0, today(store), owner)],
        [owner.encode() for count in await store.count([Increment(owner, "n", 60, 0)]) if count.total == 7],
    ]


async def test_no_name_reaches_or_forgets_what_another_user_has(store):
    for owner in AWKWARD:
        await fill(store, owner)
    for owner in AWKWARD:
        assert await holdings(store, owner) == [[owner.encode()]] * 10
        assert await forget(store, SIGNER, owner) == 1
        assert await holdings(store, owner) == [[]] * 10


async def test_forgetting_leaves_no_trace_of_the_user(store, where, tmp_path):
    for owner in "hopper", "lovelace":
        await fill(store, owner)
        await store.record([GatewayEvent("key_made", store.now(), "1", owner)])
    await store.record([entry("hopper", at=time.time() - 86400 * 100) for _ in range(1200)])
    assert await forget(store, SIGNER, "hopper") == 1201
    url, server = where
    if kind_of(url) == "redis":
        server.client.config_set("rdbcompression", "no")
        held = b"".join(key + server.client.dump(key) for key in server.client.scan_iter())
    elif kind_of(url) == "postgresql":
        held = await asyncio.to_thread(subprocess.check_output, [program("pg_dump"), url])
    else:
        held = await asyncio.to_thread(subprocess.check_output, ["cat", *tmp_path.glob("gateway.db*")])
    assert [name for name in (b"hopper", b"lovelace") if name in held or name.hex().encode() in held] == [
        b"lovelace"
    ]


async def test_the_ledger_and_usage_last_as_long_as_the_retention(url, clock):
    async with opened(url, clock, retention={"ledger": "2d"}) as brief, opened(url, clock) as patient:
        await fill(brief, "ada")
        await brief.record([entry() for _ in range(1100)])
        await Sealer(brief, SIGNER).seal()
        clock.advance(days=3)
        fresh = entry(at=brief.now())
        await brief.record([fresh])
        assert await brief.search(Search()) == [fresh]
        assert await brief.usage(0, today(brief)) == []
        assert len(await patient.search(Search(limit=2000))) == 1102
        await Retention(brief, SIGNER, 2 * 86400).erase_expired(brief.now())
        assert await patient.search(Search()) == await patient.search(Search(user="ada")) == [fresh]


async def test_only_the_first_operations_wait_for_a_store_that_hangs(store, where):
    with hanging(*where), short_deadline():
        first = await asyncio.gather(
            store.commit("ada", [Change("a", b"1", 60)]), store.record([entry()]), return_exceptions=True
        )
        assert [type(error) for error in first] == [StoreUnavailable] * 2
        for later in (
            store.ping(),
            store.recall("ada", ["a"]),
            store.search(Search()),
            store.commit("a", []),
        ):
            with pytest.raises(StoreUnavailable):
                later.send(None)  # It fails without once yielding to the loop.
    await until_back(store)
    assert await store.commit("ada", [Change("b", b"2", 60)])


async def test_an_operation_that_is_cancelled_harms_no_other(store):
    tasks = [asyncio.create_task(store.commit("ada", [Change(str(n), b"%d" % n, 60)])) for n in range(200)]
    await asyncio.sleep(0)
    for task in tasks[::2]:
        task.cancel()
    assert all(await asyncio.gather(*tasks[1::2]))
    assert await values(store, "ada", "1", "199") == [b"1", b"199"]


async def test_an_operation_that_is_at_fault_fails_alone(store):
    good, bad = await asyncio.gather(
        store.commit("ada", [Change("a", b"1", 60, expect=None)]),
        store.commit("ada", [Change("b", b"2", 60), Change("\ud800", b"3", 60)]),
        return_exceptions=True,
    )
    assert isinstance(bad, ValueError)
    assert await store.read("ada", ["a", "b"]) == [Document("ada", "a", b"1", good), None]
