from asyncspec.runners.host import available_cores, available_memory

MEMINFO = {"proc/meminfo": "MemTotal: 9000 kB\nMemAvailable: 4000 kB\n"}


def machine(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


def test_without_a_cgroup_the_kernels_estimate_counts(tmp_path):
    assert available_memory(machine(tmp_path, MEMINFO)) == 4000 * 1024


def test_a_parent_cgroups_limits_count(tmp_path):
    files = {
        "proc/self/cgroup": "0::/pod/app\n",
        "sys/fs/cgroup/pod/app/memory.max": "max\n",
        "sys/fs/cgroup/pod/app/memory.current": "100\n",
        "sys/fs/cgroup/pod/app/cpu.max": "max 100000\n",
        "sys/fs/cgroup/pod/memory.max": "5000\n",
        "sys/fs/cgroup/pod/memory.current": "3000\n",
        "sys/fs/cgroup/pod/memory.stat": "anon 2500\ninactive_file 200\nactive_file 300\n",
        "sys/fs/cgroup/pod/cpu.max": "50000 100000\n",
    }
    root = machine(tmp_path, MEMINFO | files)
    assert (available_memory(root), available_cores(root)) == (2500, 1)


def test_cgroup_version_1_counts(tmp_path):
    files = {
        "proc/self/cgroup": "4:memory:/docker/abc\n",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": "7000\n",
        "sys/fs/cgroup/memory/memory.usage_in_bytes": "1000\n",
    }
    assert available_memory(machine(tmp_path, MEMINFO | files)) == 6000
