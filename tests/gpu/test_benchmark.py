from benchmarks import gpu


def test_the_gpu_benchmark_checks_its_workloads_on_the_simulator(capsys):
    names = [name for name in gpu.WORKLOADS if name not in ("encoder 1x128", "encoder 64x128")]
    gpu.main([*names, "--device", "cuda-sim"])
    assert capsys.readouterr().out.count("not timed") == len(names)
