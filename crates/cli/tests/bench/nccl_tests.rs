//! What scripts for nccl-tests rely on: its programs' names, its flags, and the form of its output.

use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::process::{Command, Output};

use iccl_tests::command::output_of;
use serde_json::Value;
use tempfile::TempDir;

use crate::{BENCH, assert_refused, bench, printed, results};

/// A link to the benchmark.
struct Program {
    path: PathBuf,
    _directory: TempDir,
}

impl Program {
    fn named(name: &str) -> Self {
        let directory = TempDir::new().unwrap();
        let path = directory.path().join(name);
        symlink(BENCH, &path).unwrap();
        Self { path, _directory: directory }
    }

    fn run(&self, arguments: &str) -> Output {
        self.run_with(&[], arguments)
    }

    fn run_with(&self, variables: &[(&str, &str)], arguments: &str) -> Output {
        let mut command = Command::new(&self.path);
        output_of(command.envs(variables.iter().copied()).args(arguments.split_whitespace()))
    }

    fn under_icclrun(&self, ranks: &str, arguments: &str) -> Output {
        let mut command = Command::new(env!("CARGO_BIN_EXE_icclrun"));
        output_of(command.args(["-n", ranks]).arg(&self.path).args(arguments.split(' ')))
    }
}

fn rows(table: &str) -> Vec<Vec<&str>> {
    let rows = table.lines().filter(|line| !line.starts_with('#'));
    rows.map(|row| row.split_whitespace().collect()).collect()
}

fn rank_lines(table: &str) -> Vec<Vec<&str>> {
    let lines = table.lines().filter(|line| line.starts_with("#  Rank "));
    lines.map(|line| line.split_whitespace().collect()).collect()
}

#[test]
fn each_name_runs_its_operation_alone() {
    for (name, operation) in [
        ("all_reduce_perf", "all_reduce"),
        ("all_gather_perf_mpi", "all_gather"),
        ("broadcast_perf", "broadcast"),
        ("reduce_perf", "reduce"),
        ("reduce_scatter_perf", "reduce_scatter"),
        ("alltoall_perf", "all_to_all"),
        ("gather_perf", "gather"),
        ("scatter_perf", "scatter"),
        ("sendrecv_perf", "sendrecv"),
    ] {
        let arguments = "-g 2 -b 1K -e 1K -J -";
        let report: Value = printed(Program::named(name).run(arguments)).parse().unwrap();
        let [row] = &report["results"].as_array().unwrap()[..] else { panic!("{report}") };
        assert!(row["operation"] == operation && row["out_of_place"]["iterations"] == 20, "{row}");
        assert!(report["ranks"] == 2 && report["wrong"] == 0, "{report}");
        assert_eq!(report["arguments"], Value::from_iter(arguments.split(' ')));
    }
    assert_refused(&Program::named("reduce_perf").run("gather"), "reduce_perf runs only reduce");
}

#[test]
fn a_name_brings_the_default_sizes_and_one_rank() {
    let table = printed(Program::named("broadcast_perf").run("-e 33M -n 1 -c 0 -V 16"));
    assert_eq!(Vec::from_iter(rows(&table).iter().map(|row| row[0])), ["33554432", "34603008"]);
    assert!(table.contains(" step: 1048576(bytes) ") && rank_lines(&table).len() == 1, "{table}");
}

#[test]
fn the_lines_and_the_columns_are_where_parsers_look() {
    let table = printed(Program::named("all_reduce_perf").run("-b 8 -e 16 -f 2 -g 2 -w 5"));
    let lines = Vec::from_iter(table.lines().skip(1));
    let header = [
        "# Collective test starting: all_reduce_perf",
        "# nThread 1 nGpus 2 minBytes 8 maxBytes 16 step: 2(factor) warmup iters: 5 iters: 20 \
         agg iters: 1 validation: 1 graph: 0 unalign: 0",
        "#",
        "# Using devices",
    ];
    assert_eq!(lines[..4], header);
    let hostname = rustix::system::uname().nodename().to_str().unwrap().to_owned();
    for rank in 0..2 {
        let pid: u32 = rank_lines(&table)[rank][6].parse().unwrap();
        let start = format!("#  Rank  {rank} Group  0 Pid {pid:6} on {hostname:>10} device ");
        assert!(lines[4 + rank].starts_with(&start), "{table}");
    }
    let titles = "#       size         count      type   redop    root     time   algbw   busbw  \
                  #wrong     time   algbw   busbw  #wrong";
    assert!(lines[7].contains("out-of-place") && lines[8] == titles, "{table}");
    assert!(lines[10].starts_with("           8             2     float     sum      -1  "));
    assert!(lines[10..12].iter().all(|row| row.len() == titles.len()), "{table}");
    assert_eq!(lines[12], "# Out of bounds values : 0 OK");
    lines[13].strip_prefix("# Avg bus bandwidth    : ").unwrap().trim().parse::<f64>().unwrap();
    assert_eq!(lines[14..], ["#", "# Collective test concluded: all_reduce_perf", "#"]);
}

#[test]
fn a_row_of_sendrecv_has_figures_in_both_halves() {
    let table = printed(Program::named("sendrecv_perf").run("-g 2 -b 1K -e 1K"));
    let row = &rows(&table)[0];
    assert!(row[5..8] == row[9..12] && row[8] == "0" && row[12] == "N/A", "{table}");
    assert!(table.contains("both halves of a row show one measurement"), "{table}");
}

#[test]
fn flags_add_their_columns() {
    let table = printed(bench("all_reduce --ranks 2 -b 1KiB -e 1kB -n 5 -I 1 -K 2 -S 1 -C 1"));
    let titles = table.lines().find(|line| line.contains("#wrong")).unwrap();
    let half = ["cputime", "algbw", "busbw", "#wrong", "i_min", "i_max", "i_p99", "i_cv%"];
    let titles = Vec::from_iter(titles.split_whitespace().skip(6));
    assert_eq!(titles, [&half[..], &half, &["timestamp"]].concat());
    let timestamp = rows(&table)[0][21..].join(" ");
    assert_eq!(timestamp.replace(|it: char| it.is_ascii_digit(), "0"), "0000-00-00 00:00:00");
}

#[test]
fn every_flag_is_accepted_at_a_value_that_works() {
    let flags = "--nthreads 1 --ngpus 1 --stepbytes 1M --stepfactor 4 --parallel_init 1 -y 1 \
                 --cudagraph 0 -x 0 -D 0 --device_cta_count 16 -M 0 -R 0 -T 0 --unalign 3";
    let rows = results(&format!("all_gather --ranks 2 -b 1K -e 4K -d int8,double {flags}"));
    let sizes = Vec::from_iter(rows.iter().map(|row| row["size"].as_u64().unwrap()));
    assert_eq!(sizes, [1024, 4096, 1024, 4096]);
}

#[test]
fn a_value_that_cannot_be_honoured_is_refused_with_the_reason() {
    for (arguments, reason) in [
        ("-G 1", "graphs"),
        ("-y 0", "default stream"),
        ("-x 1", "CTA policy"),
        ("-D 1", "device API"),
        ("-M 1", "device memory"),
        ("-R 2", "symmetric"),
        ("-o mulsum", "premultiplier"),
        ("-K 1", "needs --per_iter_timing"),
        ("-g 3 --ranks 2", "ask for 3"),
        ("--one-sided -u 1", "--unalign"),
    ] {
        assert_refused(&bench(arguments), reason);
    }
}

#[test]
fn only_a_launcher_of_one_process_can_have_several_ranks_in_it() {
    let program = Program::named("all_reduce_perf");
    let table = printed(program.under_icclrun("1", "-t 2 -g 2 -e 8"));
    assert_eq!(rank_lines(&table).len(), 4, "{table}");
    assert_refused(&program.under_icclrun("2", "-g 2 -e 8"), "have icclrun start 4 processes");
}

#[test]
fn the_variables_split_the_ranks_and_set_a_minimum() {
    let program = Program::named("all_gather_perf");
    let table = printed(program.run_with(&[("NCCL_TESTS_SPLIT", "MOD 2")], "-g 4 -b 1K -e 1K"));
    assert_eq!(Vec::from_iter(rank_lines(&table).iter().map(|it| it[4])), ["0", "1", "0", "1"]);
    assert_eq!(rows(&table)[0][..2], ["1024", "128"], "a group has two blocks");
    assert_refused(&program.run_with(&[("NCCL_TESTS_SPLIT", "MOD 0")], ""), "NCCL_TESTS_SPLIT");

    for (minimum, status, word) in [("0", 0, "OK"), ("1e12", 1, "FAILED")] {
        let output = program.run_with(&[("NCCL_TESTS_MIN_BW", minimum)], "-g 2 -e 1K");
        let table = String::from_utf8(output.stdout).unwrap();
        let line = table.lines().find(|line| line.starts_with("# Avg bus bandwidth")).unwrap();
        assert!(output.status.code() == Some(status) && line.ends_with(word), "{table}");
    }
}
