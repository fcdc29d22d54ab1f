import concurrent.futures
import os

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from t2r.episodes.video import VideoFile, decoder, frame_index
from t2r.errors import T2RError
from tests.fixtures.episode_files import create_gray_frames, write_video

FRAME_COUNT = 40
LEVELS = 6 * np.arange(FRAME_COUNT)
TIMES = {
    "constant": np.arange(FRAME_COUNT) / 10,
    "variable": np.cumsum([0, *np.resize([0.1, 0.03, 0.25, 0.06], FRAME_COUNT - 1)]),
    "late_last_frame": np.append(np.arange(FRAME_COUNT - 1) / 10, 5),
    "late_start": 2 + np.arange(FRAME_COUNT) / 10,
}
ENCODINGS = {
    "h264.mp4": ("libx264", {"x264-params": "keyint=12:b-adapt=0:scenecut=0:open-gop=1"}),
    "h264.mkv": ("libx264", {"x264-params": "keyint=12:b-adapt=0:scenecut=0"}),
    "hevc.mp4": ("hevc", {"g": "2", "x265-params": "log-level=none"}),
    "av1.mp4": ("libsvtav1", {"g": "2", "preset": "12"}),
}


@pytest.fixture(scope="module", params=TIMES)
def times(request):
    return TIMES[request.param]


@pytest.fixture(scope="module", params=ENCODINGS)
def encoded_path(request, times, tmp_path_factory):
    codec, options = ENCODINGS[request.param]
    path = tmp_path_factory.mktemp("video") / request.param
    return str(write_video(path, create_gray_frames(LEVELS, 64), times, codec, "yuv420p", options))


@pytest.fixture
def video(tmp_path):
    """A lossless video with a key frame every 6 frames."""
    return VideoFile(str(write_video(tmp_path / "video.mp4", create_gray_frames(LEVELS))))


def read_levels(video, *positions):
    return video.read_frames(np.array(positions))[:, 0, 0, 0].tolist()


def count_calls(monkeypatch, owner, name):
    calls = []
    function = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(args) or function(*args))
    return calls


def test_index_has_the_presentation_times(encoded_path, times):
    np.testing.assert_allclose(VideoFile(encoded_path).index.times, times, atol=1e-3)


def test_any_sequence_of_reads_equals_sequential_decoding(encoded_path):
    with av.open(encoded_path) as container:
        expected = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode()])
    np.testing.assert_allclose(expected.mean((1, 2, 3)), LEVELS, atol=5)
    video = VideoFile(encoded_path)
    rng = np.random.default_rng(0)
    for start in [*rng.permutation(FRAME_COUNT), *range(0, FRAME_COUNT, 2)]:
        positions = np.arange(start, min(start + rng.choice([1, 1, 2, 3, 20]), FRAME_COUNT))
        np.testing.assert_equal(video.read_frames(positions), expected[positions])


def test_positions_may_repeat_and_decrease(video):
    @given(st.lists(st.integers(0, FRAME_COUNT - 1), min_size=1, max_size=20))
    def check_positions(positions):
        assert read_levels(video, *positions) == LEVELS[positions].tolist()

    check_positions()


def test_reads_just_ahead_need_no_seek(video, monkeypatch):
    opens = count_calls(monkeypatch, decoder, "open_source")
    seeks = count_calls(monkeypatch, decoder.Decoder, "_seek")
    levels = [read_levels(video, *positions) for positions in [(7, 8), (8, 9), (11,), (12, 13)]]
    assert levels == [[42, 48], [48, 54], [66], [72, 78]]
    assert (len(opens), len(seeks)) == (1, 1)
    assert read_levels(video, 31) == [186]
    assert (len(opens), len(seeks)) == (1, 2)


def test_mp4_index_reads_only_the_last_packets(video, monkeypatch):
    scans = count_calls(monkeypatch, frame_index, "_read_packets")
    assert len(video.index.times) == FRAME_COUNT
    assert [start_pts * video.index.time_base for *_, start_pts in scans] == [pytest.approx(2.4)]


def test_threads_read_one_file_concurrently(video):
    positions = np.random.default_rng(0).integers(FRAME_COUNT, size=300)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        levels = list(pool.map(lambda position: read_levels(video, position)[0], positions))
    assert levels == LEVELS[positions].tolist()


def test_number_of_open_files_is_bounded(video):
    descriptor_count = len(os.listdir("/dev/fd"))
    videos = [VideoFile(video.path) for _ in range(100)]
    assert [read_levels(video, 5) for video in videos] == [[30]] * 100
    assert len(os.listdir("/dev/fd")) <= descriptor_count + 64


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_process_opens_its_own_decoder(video, monkeypatch):
    assert read_levels(video, 1) == [6]
    opens = count_calls(monkeypatch, decoder, "open_source")
    if (process_id := os.fork()) == 0:
        try:
            os._exit(0 if read_levels(video, 39) == [234] and opens else 1)
        finally:
            os._exit(2)
    assert os.waitpid(process_id, 0)[1] == 0
    assert (read_levels(video, 2), opens) == ([12], [])


def test_index_omits_the_frames_that_a_truncated_file_lacks(video, tmp_path):
    path = tmp_path / "streamable.mp4"
    with (
        av.open(video.path) as source,
        av.open(path, "w", options={"movflags": "faststart"}) as copy,
    ):
        stream = copy.add_stream_from_template(source.streams.video[0])
        for packet in source.demux():
            if packet.size:
                packet.stream = stream
                copy.mux(packet)
    with av.open(path) as container:
        offset = container.streams.video[0].index_entries[30].pos
    path.write_bytes(path.read_bytes()[: offset + 5])
    assert len(VideoFile(str(path)).index.times) == 30


def test_invalid_file_error_names_it(tmp_path):
    (path := tmp_path / "camera.mp4").write_bytes(b"not a video" * 200)
    with pytest.raises(T2RError, match="camera.mp4 cannot be read"):
        read_levels(VideoFile(str(path)), 0)
