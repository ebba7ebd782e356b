//! Runs every example on real processes.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use iccl_tests::{Job, Running};

/// Every program in `src/bin`, so that a new one cannot be left out.
fn examples() -> Vec<String> {
    let sources = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/src/bin")).unwrap();
    let name = |path: PathBuf| path.file_stem().unwrap().to_str().unwrap().to_owned();
    let names: Vec<_> = sources.map(|entry| name(entry.unwrap().path())).collect();
    assert!(names.contains(&"train".into()));
    names
}

fn program(name: &str) -> PathBuf {
    Path::new(env!("CARGO_BIN_EXE_train")).with_file_name(name)
}

#[test]
fn every_example_passes_with_no_launcher() {
    for name in examples() {
        let alone = Running::start([Command::new(program(&name))], Duration::from_secs(120));
        alone.wait().assert_success();
    }
}

#[test]
fn every_example_passes_in_worlds_of_several_sizes() {
    for name in examples() {
        for size in [2, 3, 8] {
            let outcome = Job::new(size, [program(&name)]).run();
            outcome.assert_success();
            let place = if name == "threads" { "thread 0".into() } else { format!("0 of {size}:") };
            let output = &outcome.ranks[0].output;
            assert!(output.contains(&place), "{name} on {size} ranks said: {output}");
        }
    }
}

#[test]
#[cfg(feature = "all-devices")]
fn every_example_passes_on_mixed_devices() {
    for name in examples() {
        let devices = iccl_tests::devices::Devices::of("nvidia metax nvidia cpu metax");
        devices.run(&devices.job([program(&name)])).assert_success();
        assert!(name != "all_reduce" || devices.counters(1).reduce_scatter.calls > 0);
    }
}

#[test]
fn gather_takes_4_mib_from_each_of_16_ranks_unless_told_otherwise() {
    let gather = |size, arguments: &[&str]| {
        let command = [program("gather")].into_iter().chain(arguments.iter().map(Into::into));
        Job::new(size, command).run().ranks.swap_remove(0)
    };
    assert!(gather(16, &[]).output.contains("0 of 16: gathered 4 MiB"));
    assert!(gather(2, &["1"]).output.contains("0 of 2: gathered 1 MiB"));
    let rejected = gather(1, &["lots"]);
    assert!(!rejected.status.success() && rejected.output.contains("not lots"));
}

#[test]
fn a_failed_call_gives_a_non_zero_status() {
    // `gather` reads an argument, so its ranks can be made to disagree on the length.
    let job = Job::new(2, [program("gather")]).start_with(|rank, program| {
        let mut command = Command::new(program);
        command.arg((rank + 1).to_string());
        command
    });
    let root = job.wait().ranks.swap_remove(0);
    assert!(!root.status.success() && root.output.contains("disagree"), "{}", root.output);
}

#[test]
fn the_server_is_idle_for_longer_than_its_timeout_and_then_shuts_down() {
    let outcome = Job::new(3, [program("server"), "4".into()]).run();
    outcome.assert_success().assert_printed(0, "served 16 clients, and was idle for 5s");
    outcome.assert_printed(1, "answered 64 prompts").assert_printed(2, "answered 64 prompts");
}

#[test]
fn the_readme_lists_every_example() {
    for name in examples() {
        assert!(include_str!("../README.md").contains(&format!("(src/bin/{name}.rs)")), "{name}");
    }
}

#[test]
fn training_goes_on_without_a_killed_rank() {
    for victim in [0, 2] {
        let outcome = Job::new(4, [program("recover"), victim.to_string().into()]).run();
        outcome.assert_success_but(&[victim]).assert_printed(1, &format!("rank {victim} (pid "));
        outcome.assert_printed(3, "rank 2 of 3: loss 0.00").assert_printed(3, "after 100 steps");
    }
}
