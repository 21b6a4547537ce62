//! How much memory this process can still take on Linux: the smaller of what the machine and a container leave.

use std::fs::read_to_string;
use std::path::Path;

/// The files of one version of the control groups' memory controller.
struct Controller {
    /// What names it in `/proc/self/cgroup`, and its folder in `/sys/fs/cgroup`.
    name: &'static str,
    limit: &'static str,
    usage: &'static str,
    /// The keys of `memory.stat` that count cached files, which the kernel drops before it refuses memory.
    cached: [&'static str; 2],
}

const CONTROLLERS: [Controller; 2] = [
    Controller {
        name: "",
        limit: "memory.max",
        usage: "memory.current",
        cached: ["active_file", "inactive_file"],
    },
    Controller {
        name: "memory",
        limit: "memory.limit_in_bytes",
        usage: "memory.usage_in_bytes",
        cached: ["total_active_file", "total_inactive_file"],
    },
];

/// `None` where the system does not say.
pub fn free_bytes() -> Option<u64> {
    free_bytes_under(Path::new("/"))
}

fn free_bytes_under(root: &Path) -> Option<u64> {
    let machine = read_to_string(root.join("proc/meminfo")).ok()?;
    let free = (number(&machine, "MemAvailable:")? + number(&machine, "SwapFree:").unwrap_or(0)) * 1024;
    let memberships = read_to_string(root.join("proc/self/cgroup")).unwrap_or_default();
    let limits = CONTROLLERS.iter().filter_map(|controller| controller.min_free(root, &memberships));
    limits.chain([free]).min()
}

/// The number that follows `key` at the start of a line.
fn number(text: &str, key: &str) -> Option<u64> {
    let mut lines = text.lines().map(str::split_whitespace);
    lines.find_map(|mut words| words.next().filter(|&word| word == key).and(words.next())?.parse().ok())
}

impl Controller {
    /// Every group above the process's own limits it too. A container sees only the top of that path.
    fn min_free(&self, root: &Path, memberships: &str) -> Option<u64> {
        let mut groups = memberships.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
        let (_, own) = groups.find(|(names, _)| names.split(',').any(|name| name == self.name))?;
        let mount = root.join("sys/fs/cgroup").join(self.name);
        Path::new(own.trim_start_matches('/'))
            .ancestors()
            .filter_map(|group| self.free(&mount.join(group)))
            .min()
    }

    fn free(&self, group: &Path) -> Option<u64> {
        let bytes = |file| read_to_string(group.join(file)).ok()?.trim().parse::<u64>().ok();
        let (limit, usage) = (bytes(self.limit)?, bytes(self.usage).unwrap_or(0));
        let statistics = read_to_string(group.join("memory.stat")).unwrap_or_default();
        let cached = self.cached.iter().filter_map(|key| number(&statistics, key)).sum();
        Some(limit.saturating_sub(usage.saturating_sub(cached)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn free_with(files: &[(&str, &str)]) -> Option<u64> {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in [("proc/meminfo", "MemAvailable:  9 kB\nSwapFree: 1 kB\n")].iter().chain(files) {
            let path = root.path().join(name);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
        }
        free_bytes_under(root.path())
    }

    #[test]
    fn the_tightest_limit_counts_and_cached_files_are_free() {
        assert_eq!(free_with(&[]), Some(10240));
        let nested = [
            ("proc/self/cgroup", "0::/pod/job\n"),
            ("sys/fs/cgroup/pod/job/memory.max", "max\n"),
            ("sys/fs/cgroup/pod/memory.max", "5000\n"),
            ("sys/fs/cgroup/pod/memory.current", "4000\n"),
            ("sys/fs/cgroup/pod/memory.stat", "anon 1000\ninactive_file 2000\nactive_file 1000\n"),
        ];
        assert_eq!(free_with(&nested[..2]), Some(10240));
        assert_eq!(free_with(&nested), Some(4000));
        let older_container = [
            ("proc/self/cgroup", "5:cpu:/\n4:memory:/docker/1f\n0::/\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "3000\n"),
            ("sys/fs/cgroup/memory/memory.usage_in_bytes", "1000\n"),
        ];
        assert_eq!(free_with(&older_container), Some(2000));
    }
}
