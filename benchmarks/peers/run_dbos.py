"""DBOS on SQLite. A session is a workflow; each model call and each tool call is a step.

wal     the file is put in WAL mode beforehand, which DBOS does not do
pool1   one connection, so that writers wait in line and not in SQLite's busy handler
async   async workflows, with a step's calls gathered. Otherwise the calls run one after another
"""

import asyncio
import sqlite3
from contextlib import closing

from dbos import DBOS, SetWorkflowID
from workload import DATABASE, PROMPT, Job, Message

job = Job()


@DBOS.step()
def ask(history: list[Message]) -> Message:
    return job.reply(history)


@DBOS.step()
def work(call: dict[str, int]) -> Message:
    return job.result(call)


@DBOS.workflow()
def turn() -> str:
    history = [PROMPT]
    while (reply := ask(history))["calls"]:
        history += [reply, *map(work, reply["calls"])]
    return reply["text"]


@DBOS.step()
async def ask_async(history: list[Message]) -> Message:
    return job.reply(history)


@DBOS.step()
async def work_async(call: dict[str, int]) -> Message:
    return job.result(call)


@DBOS.workflow()
async def turn_async() -> str:
    history = [PROMPT]
    while (reply := await ask_async(history))["calls"]:
        history += [reply, *await asyncio.gather(*map(work_async, reply["calls"]))]
    return reply["text"]


def run_in_threads() -> None:
    handles = []
    for name in job.names:
        if job.resume:
            handles.append(DBOS.retrieve_workflow(name))  # launching has begun to recover it
        else:
            with SetWorkflowID(name):
                handles.append(DBOS.start_workflow(turn))
    for handle in handles:
        handle.get_result()


async def run_in_tasks() -> None:
    async def run(name: str) -> None:
        with SetWorkflowID(name):
            await turn_async()

    await asyncio.gather(*map(run, job.names))


if "wal" in job.options and not job.resume:
    with closing(sqlite3.connect(DATABASE)) as connection:
        connection.execute("PRAGMA journal_mode=WAL")
config = {"name": "compare", "system_database_url": f"sqlite:///{DATABASE}"}
config |= {"enable_otlp": False, "log_level": "ERROR"}
DBOS(config=config | ({"sys_db_pool_size": 1} if "pool1" in job.options else {}))
DBOS.launch()
with job.timed():
    if "async" in job.options and not job.resume:
        asyncio.run(run_in_tasks())
    else:
        run_in_threads()
DBOS.destroy()
job.report()
