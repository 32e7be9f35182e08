import anyio
import pytest

from onceward.testing.conformance import CASES, DRIVERS, Driver, check_conformance


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("driver", DRIVERS)
def test_conforms(driver, case):
    check_conformance(DRIVERS[driver], case, timeout=20)


def test_a_driver_that_skips_its_calls_fails():
    async def drive(session):
        while True:
            if result := (await session.seal_step(await session.run_model_call())).result:
                return result

    with pytest.raises(AssertionError, match=r"a_tool_round_trip.*the effects"):
        check_conformance(Driver(drive))


def test_a_driver_that_hangs_fails():
    with pytest.raises(AssertionError, match=r"turns_build_on_each_other.*did not finish within 0\.05 s"):
        check_conformance(Driver(lambda session: anyio.sleep_forever()), timeout=0.05)
