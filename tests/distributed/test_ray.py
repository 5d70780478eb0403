from tests.support import ROOT, code_of, python

AFTER_THE_GUIDE = """
    from tests.distributed.on_ray import check_loopback_only, with_killed_worker, map_column
    from tests.onnx.support import parse

    x, weight = np.random.rand(101, 600).astype(np.float32), np.random.rand(600, 600)
    text = "g (double[n, 600] x) => (double[n, 600] y) { y = MatMul(x, weight) }"
    made = with_killed_worker(predictor(parse(text, weight=weight), batch_size=8), ".")
    data = ray.data.from_items([{"id": i, "x": row} for i, row in enumerate(x)])
    np.testing.assert_allclose(map_column(data, made, 8, "y", workers=1), x @ weight, 1e-12)
    check_loopback_only()
assert not ray.is_initialized() and "RAY_USAGE_STATS_ENABLED" not in __import__("os").environ
"""


def test_the_guide_runs_and_a_killed_worker_loses_nothing(tmp_path):
    """Both checks share a cluster, which is slow to start. Ray writes a token to HOME."""
    code = code_of(ROOT / "docs" / "ray.md") + AFTER_THE_GUIDE
    done = python("-c", code, cwd=tmp_path, path=ROOT, env={"HOME": str(tmp_path)})
    assert done.returncode == 0, done.stderr
    assert "too large" not in done.stderr
    assert (tmp_path / "killed").exists()
    assert len(set((tmp_path / "started").read_text().split())) == 2
