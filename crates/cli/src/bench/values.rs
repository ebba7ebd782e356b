//! Parses the values of the flags.

use std::fmt;
use std::time::Duration;

use clap::builder::RangedU64ValueParser;
use comm::{DataType, ReduceOp};

use crate::bench::operation::Operation;
use crate::bench::options::Roots;

/// What nccl-tests calls `dtype`.
pub(crate) fn type_name(dtype: DataType) -> String {
    match dtype {
        DataType::F16 => "half".into(),
        DataType::Bf16 => "bfloat16".into(),
        DataType::F32 => "float".into(),
        DataType::F64 => "double".into(),
        _ => dtype.to_string().replace('i', "int").replace('u', "uint"),
    }
}

/// The one of `all` that `text` names, or all of them. Case and underscores do not matter.
fn select<T: Copy + fmt::Display>(
    text: &str,
    all: &'static [T],
    name: fn(T) -> String,
) -> Result<&'static [T], String> {
    let plain = |text: &str| text.to_lowercase().replace(['_', '-'], "");
    let text = plain(text);
    match all.iter().position(|&it| text == plain(&name(it)) || text == it.to_string()) {
        Some(index) => Ok(&all[index..=index]),
        None if text == "all" => Ok(all),
        None => {
            let names: Vec<_> = all.iter().map(|&it| name(it)).collect();
            Err(format!("expected all, or one of {}", names.join(", ")))
        }
    }
}

pub(super) fn operations(text: &str) -> Result<&'static [Operation], String> {
    select(text, Operation::ALL, |operation| operation.to_string())
}

pub(super) fn types(text: &str) -> Result<&'static [DataType], String> {
    select(text, DataType::ALL, type_name)
}

pub(super) fn operators(text: &str) -> Result<&'static [ReduceOp], String> {
    if text == "mulsum" {
        return Err(
            "iccl-bench does not time the sum with a premultiplier; avg is the nearest".into()
        );
    }
    // As in nccl-tests, `all` means the operators that suit every type.
    let name: fn(ReduceOp) -> String = |op| op.to_string();
    select(text, ReduceOp::ALL, name).or_else(|expected| {
        select(text, ReduceOp::BITWISE, name).map_err(|_| expected + ", and, or, xor")
    })
}

pub(super) fn roots(text: &str) -> Result<Roots, &'static str> {
    match text {
        "all" | "-1" => Ok(Roots::All),
        "rotate" => Ok(Roots::Rotate),
        _ => text.parse().map(Roots::One).map_err(|_| "expected a rank, all or rotate"),
    }
}

pub(super) fn bytes(text: &str) -> Result<usize, &'static str> {
    let text = text.to_uppercase();
    let text = ["IB", "B"].iter().find_map(|unit| text.strip_suffix(unit)).unwrap_or(&text);
    let units = [("K", 1 << 10), ("M", 1 << 20), ("G", 1 << 30), ("", 1)];
    let size = units.iter().find_map(|&(suffix, unit)| {
        Some(text.strip_suffix(suffix)?.parse::<f64>().ok()? * f64::from(unit))
    });
    match size {
        Some(size) if (0.0..isize::MAX as f64).contains(&size) => Ok(size as usize),
        _ => Err("expected a number of bytes below 2^63, such as 8, 64K, 1.5M or 2G"),
    }
}

pub(super) fn step(text: &str) -> Result<usize, &'static str> {
    Some(bytes(text)?).filter(|&step| step > 0).ok_or("a step is at least one byte")
}

/// As in nccl-tests, 0 turns the timeout off.
pub(super) fn seconds(text: &str) -> Result<Duration, &'static str> {
    let duration = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    let duration = duration.ok_or("expected a number of seconds, or 0 for no timeout")?;
    Ok(if duration.is_zero() { Duration::MAX } else { duration })
}

pub(super) fn between(min: u64, max: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(min..=max)
}

pub(super) fn at_least(min: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(min..)
}
