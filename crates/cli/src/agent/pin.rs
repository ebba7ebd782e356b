//! Shares this process's CPUs among ranks.

use std::collections::BTreeMap;
use std::fs;

use rustix::thread::{CpuSet, sched_getaffinity};

/// The CPUs of each of `ranks` ranks, or `None` if they cannot be shared evenly.
pub(super) fn shares(ranks: usize) -> Option<Vec<CpuSet>> {
    let shares = divide(&allowed_cores()?, ranks)?;
    tracing::debug!(?shares, "pinning local ranks to CPUs");
    let to_set = |cpus: &Vec<usize>| {
        let mut set = CpuSet::new();
        cpus.iter().for_each(|&cpu| set.set(cpu));
        set
    };
    Some(shares.iter().map(to_set).collect())
}

/// The CPUs that we may use, by physical core, with each socket's cores together.
fn allowed_cores() -> Option<Vec<Vec<usize>>> {
    let allowed = sched_getaffinity(None).ok()?;
    let mut cores = BTreeMap::<_, Vec<_>>::new();
    for cpu in (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)) {
        let first_number = |file| {
            let path = format!("/sys/devices/system/cpu/cpu{cpu}/topology/{file}");
            fs::read_to_string(path).ok()?.split([',', '-', '\n']).next()?.parse::<usize>().ok()
        };
        let core = first_number("thread_siblings_list").unwrap_or(cpu);
        cores.entry((first_number("physical_package_id"), core)).or_default().push(cpu);
    }
    Some(cores.into_values().collect())
}

fn divide(cores: &[Vec<usize>], ranks: usize) -> Option<Vec<Vec<usize>>> {
    if ranks <= cores.len() {
        return Some(cores.chunks(cores.len() / ranks).take(ranks).map(<[_]>::concat).collect());
    }
    let cpus = cores.concat();
    if ranks > cpus.len() {
        // The kernel lets ranks that wake each other pile up on one CPU. Neighbours, which talk the
        // most, do best on different ones, where they run at the same time.
        let dealt = cpus.iter().cycle().take(ranks).map(|&cpu| vec![cpu]);
        return ranks.is_multiple_of(cpus.len()).then(|| dealt.collect());
    }
    // Ranks must share cores. Deal them out, so that no core gets a second before all have one.
    let mut seats: Vec<_> = (0..cores.len())
        .flat_map(|core| (0..cores[core].len()).map(move |round| (round, core)))
        .collect();
    seats.sort_unstable();
    let mut tenants = vec![0; cores.len()];
    seats.iter().take(ranks).for_each(|&(_, core)| tenants[core] += 1);
    let cores = cores.iter().zip(tenants);
    let width = cores.clone().map(|(cpus, tenants)| cpus.len() / tenants).min()?;
    let shares = cores.flat_map(|(cpus, tenants)| cpus.chunks(width).take(tenants));
    Some(shares.map(<[_]>::to_vec).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn four_cores_of_two() -> Vec<Vec<usize>> {
        (0..4).map(|core| vec![core, core + 4]).collect()
    }

    #[test]
    fn ranks_get_equal_runs_of_whole_cores() {
        let cores = four_cores_of_two();
        assert_eq!(divide(&cores, 1).unwrap(), [[0, 4, 1, 5, 2, 6, 3, 7]]);
        assert_eq!(divide(&cores, 2).unwrap(), [[0, 4, 1, 5], [2, 6, 3, 7]]);
        assert_eq!(divide(&cores, 3).unwrap(), [[0, 4], [1, 5], [2, 6]]);
    }

    #[test]
    fn siblings_are_split_only_when_every_core_is_taken() {
        assert_eq!(divide(&four_cores_of_two(), 5).unwrap(), [[0], [4], [1], [2], [3]]);
        assert_eq!(divide(&[vec![0], vec![1, 2]], 3).unwrap(), [[0], [1], [2]]);
        let wide = [vec![0, 1, 2, 3], vec![4, 5, 6, 7]];
        assert_eq!(divide(&wide, 4).unwrap(), [[0, 1], [2, 3], [4, 5], [6, 7]]);
    }

    #[test]
    fn more_ranks_than_cpus_are_pinned_only_if_each_cpu_gets_as_many() {
        assert_eq!(divide(&four_cores_of_two(), 8).unwrap().len(), 8);
        assert_eq!(divide(&four_cores_of_two(), 9), None);
        assert_eq!(divide(&[vec![2], vec![5]], 4).unwrap(), [[2], [5], [2], [5]]);
    }
}
