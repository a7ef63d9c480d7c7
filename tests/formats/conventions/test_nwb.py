import datetime

import pynwb
import pytest
from pynwb.ecephys import ElectricalSeries

from h5feed import Field, FormatError, RowDataset
from h5feed.transforms import Pad
from oracle import assert_equal, assert_travels, assert_values, numbers

SERIES = {
    "scaled": {"data": numbers((6, 20), "i2"), "conversion": 1.95e-7, "offset": -0.5},
    "single": {"data": numbers(6, "f4"), "conversion": 0.1},
    "compressed": {"data": pynwb.H5DataIO(numbers(6, "u1"), compression="gzip"), "offset": 2.0},
    "plain": {"data": numbers(6, "i2")},
}


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    start = datetime.datetime(2020, 1, 1, tzinfo=datetime.timezone.utc)
    file = pynwb.NWBFile("a test", "test", start)
    for name, options in SERIES.items():
        file.add_acquisition(pynwb.TimeSeries(name=name, unit="V", rate=1.0, **options))
    group = file.create_electrode_group("shank", "", "brain", file.create_device("probe"))
    for _ in range(2):
        file.add_electrode(group=group, location="brain")
    electrodes = file.create_electrode_table_region([0, 1], "both")
    options = {"data": numbers((6, 2), "i2"), "channel_conversion": [1.0, 2.0], "rate": 1.0}
    file.add_acquisition(ElectricalSeries(name="channels", electrodes=electrodes, **options))
    file.add_unit_column("bursts", "twice ragged", index=2)
    for count in (3, 0, 300):
        file.add_unit(spike_times=numbers(count, "f8"), bursts=[[1.0] * count, [2.0]])
    for tags in (["left", "fast"], [], ["right"]):
        file.add_epoch(0.0, 1.0, tags)
    path = tmp_path_factory.mktemp("nwb") / "a.nwb"
    with pynwb.NWBHDF5IO(path, "w") as io:
        io.write(file)
    with pynwb.NWBHDF5IO(path) as io:
        yield path, io.read()


@pytest.mark.parametrize("name", ["scaled", "single", "compressed"])
def test_a_series_comes_in_its_unit(recording, native, name):
    path, file = recording
    ds = RowDataset(path, f"acquisition/{name}/data", decode=True, native=native)
    assert_values(ds[:], file.acquisition[name].get_data_in_units())


def test_ragged_columns_follow_their_index(recording, native, tmp_path):
    path, file = recording
    units = RowDataset(path, "*", groups="units", decode=True, native=native)[:]
    assert units.keys() == {"id", *file.units.colnames}
    assert_equal(units["spike_times"], file.units["spike_times"][:])
    assert_equal(units["bursts"], file.units["bursts"][:])
    tags = RowDataset(path, "intervals/epochs/tags", decode=True, native=native)[:]
    assert tags == [list(each) for each in file.epochs["tags"][:]]
    field = Field("units/spike_times", transform=Pad(4))
    assert_travels(
        lambda **more: RowDataset(path, field, decode=True, native=native, **more), tmp_path
    )


def test_the_default_warns_where_the_values_would_differ(recording):
    path, _ = recording
    assert_values(RowDataset(path, "acquisition/plain/data")[:], SERIES["plain"]["data"])
    stored = RowDataset(path, "acquisition/scaled/data", decode=False)
    assert_values(stored[:], SERIES["scaled"]["data"])
    assert len(RowDataset(path, "units/spike_times", decode=False)) == 303


def test_a_conversion_for_each_channel_is_refused_by_name(recording):
    with pytest.raises(FormatError, match="does not decode NWB's `channel_conversion`"):
        RowDataset(recording[0], "acquisition/channels/data", decode=True)
