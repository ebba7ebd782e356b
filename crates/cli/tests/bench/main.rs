//! `iccl-bench`, with ranks of its own.

#![allow(clippy::unwrap_used, reason = "helpers of tests")]

mod links;
mod nccl_tests;

use std::process::{Command, Output};

use iccl_tests::command::output_of;
use serde_json::Value;

const BENCH: &str = env!("CARGO_BIN_EXE_iccl-bench");

fn bench(arguments: &str) -> Output {
    output_of(Command::new(BENCH).args(arguments.split(' ')))
}

/// What a run that must succeed has printed.
#[track_caller]
fn printed(output: Output) -> String {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
fn assert_refused(output: &Output, phrase: &str) {
    let error = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.code() == Some(2) && error.contains(phrase), "{phrase}: {error}");
}

fn results(arguments: &str) -> Vec<Value> {
    let report: Value = printed(bench(&format!("{arguments} -n 1 -J -"))).parse().unwrap();
    assert_eq!(report["wrong"], 0);
    report["results"].as_array().unwrap().clone()
}

#[test]
fn every_operation_type_and_operator_is_checked() {
    let rows = results("all --ranks 3 -b 1K -e 1K -d all -o all");
    assert!(
        rows.len() == 4 * 14 * 5 + 14 * 4 + 11 * 14 + 1
            && rows
                .iter()
                .all(|row| row["out_of_place"]["wrong"] == 0 || row["operation"] == "barrier")
    );
    assert_eq!(results("all_reduce,sendrecv --ranks 2 -b 1M -e 1M -R 1 -m 3").len(), 2);
    let bitwise = results("all_reduce,scan --ranks 3 -b 1K -e 1K -d int8,float -o and,or,xor");
    assert_eq!(bitwise.len(), 2 * 3);
}

#[test]
fn experts_agree_with_the_composed_job() {
    for flags in ["--ranks 3", "--ranks 2 -R 1"] {
        let output =
            bench(&format!("--experts small,9x5x4x6 --routing even,holes,skewed -n 1 {flags}"));
        let text = String::from_utf8_lossy(&output.stdout);
        assert!(output.status.success(), "{text}{}", String::from_utf8_lossy(&output.stderr));
        assert_eq!(text.lines().filter(|row| row.ends_with(" 0")).count(), 6, "{text}");
    }
    for shape in ["decode", "1x1x4x3", "1x0x1x3", "1x1x3"] {
        assert_eq!(bench(&format!("--experts {shape} --ranks 3")).status.code(), Some(2));
    }
}

#[test]
fn one_sided_operations_have_a_checked_row_for_each_size() {
    let output = bench("--one-sided --ranks 3 -b 8 -e 2M -f 512 -n 2");
    let text = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success(), "{text}{}", String::from_utf8_lossy(&output.stderr));
    assert_eq!(text.lines().filter(|row| row.ends_with(" 0")).count(), 3, "{text}");
    assert_eq!(bench("--one-sided --ranks 1").status.code(), Some(2));
}

#[test]
fn bus_bandwidth_has_the_factors_of_nccl_tests() {
    let rows = results("all_reduce,all_gather,broadcast --ranks 4 -b 4K -e 4K");
    for (row, factor) in rows.iter().zip([1.5, 0.75, 1.0]) {
        let [time, algbw, busbw] =
            ["time_us", "algbw", "busbw"].map(|it| row["in_place"][it].as_f64().unwrap());
        assert!(
            (algbw * time / 4.096 - 1.0).abs() < 1e-9 && (busbw / algbw - factor).abs() < 1e-9,
            "{row}"
        );
    }
}

#[test]
fn the_table_has_a_row_for_each_size_and_comments_besides() {
    let table =
        String::from_utf8(bench("all_reduce --ranks 2 -b 8 -e 128 -f 4 -n 2").stdout).unwrap();
    let rows = table.lines().filter(|line| !line.starts_with('#'));
    let starts: Vec<_> =
        rows.map(|row| Vec::from_iter(row.split_whitespace().take(5)).join(" ")).collect();
    assert_eq!(starts, ["8 2 float sum -1", "32 8 float sum -1", "128 32 float sum -1"]);
}

#[test]
fn the_algorithms_are_printed_once() {
    let table = String::from_utf8(bench("--algorithms --ranks 4").stdout).unwrap();
    assert_eq!(table.matches("all_reduce=direct,sliced@8192\n").count(), 1, "{table}");
}

#[test]
fn a_mistake_is_named() {
    for (arguments, phrase) in [
        ("reduce --ranks 2 -r 2", "root"),
        ("-b 2K -e 1K", "-b"),
        ("-d fp4", "bfloat16"),
        ("-o xor", "integers"),
        ("scan -o avg", "average"),
    ] {
        assert_refused(&bench(arguments), phrase);
    }
}

#[test]
fn each_rank_prints_a_failure_once_with_its_number() {
    let mut command = Command::new(BENCH);
    command.args(["barrier", "--ranks", "2"]).env("INFINICCL_SIMD", "none");
    let errors = String::from_utf8(output_of(&mut command).stderr).unwrap();
    let lines = Vec::from_iter(errors.lines().filter(|line| line.contains("INFINICCL_SIMD")));
    assert_eq!(lines.len(), 2, "{errors}");
    assert!(lines.iter().any(|line| line.starts_with("iccl-bench: rank 1: ")), "{errors}");
}
