//! Converts the arguments of atomics, signals and waits.

use comm::rma::{self, Atomic, Compare, Signal};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;

use super::Any;
use crate::error::{reject, unsigned};

pub(super) trait Word: rma::Word + TryFrom<i128> + Into<i128> {
    /// The name of its dtype.
    const NAME: &str;

    fn widen(self) -> i128 {
        self.into()
    }
}

macro_rules! words {
    ($($type:ty: $name:literal),*) => {$(
        impl Word for $type {
            const NAME: &str = $name;
        }
    )*};
}

words!(i32: "int32", u32: "uint32", i64: "int64", u64: "uint64");

/// Evaluates `$body` with `$word` as the [`Word`] whose name is `$dtype`.
macro_rules! with_word {
    ($dtype:expr, $word:ident, $body:expr) => {
        with_word!($dtype, $word, $body, i64, u64, i32, u32)
    };
    ($dtype:expr, $word:ident, $body:expr, $($type:ty),*) => {
        match $dtype {
            $(<$type as Word>::NAME => {
                type $word = $type;
                $body
            })*
            other => Err(reject(
                "dtype",
                format!("is {other}, but must be int32, uint32, int64 or uint64"),
            )),
        }
    };
}

pub(super) use with_word;

/// Converts the argument `name` to a word. A value that does not fit is not wrapped around.
pub(super) fn word_of<W: Word>(name: &str, value: &Any<'_>) -> PyResult<W> {
    let word = value.extract::<i128>().ok().and_then(|it| W::try_from(it).ok());
    let problem = || format!("is {value:?}, but must be an integer that fits in {}", W::NAME);
    word.ok_or_else(|| reject(name, problem()))
}

pub(super) fn atomic_of<W: Word>(
    op: &Any<'_>,
    value: &Any<'_>,
    expected: &Any<'_>,
) -> PyResult<Atomic<W>> {
    let unused = |name, given: &Any<'_>| match given.is_none() {
        true => Ok(()),
        false => Err(reject(name, format!("is {given:?}, but must be None with {op:?}"))),
    };
    let operand = || unused("expected", expected).and_then(|()| word_of("value", value));
    Ok(match op.extract::<PyBackedStr>().as_deref() {
        Ok("load") => {
            unused("value", value).and(unused("expected", expected)).map(|()| Atomic::Load)?
        }
        Ok("set") => Atomic::Set(operand()?),
        Ok("add") => Atomic::Add(operand()?),
        Ok("and") => Atomic::And(operand()?),
        Ok("or") => Atomic::Or(operand()?),
        Ok("xor") => Atomic::Xor(operand()?),
        Ok("compare_swap") => Atomic::CompareSwap {
            expected: word_of("expected", expected)?,
            new: word_of("value", value)?,
        },
        _ => {
            let choices = "'load', 'set', 'add', 'and', 'or', 'xor' or 'compare_swap'";
            return Err(reject("op", format!("is {op:?}, but must be {choices}")));
        }
    })
}

pub(super) fn signal_of(op: &Any<'_>, value: &Any<'_>) -> PyResult<Signal> {
    let value = unsigned("signal_value", value)?;
    match op.extract::<PyBackedStr>().as_deref() {
        Ok("set") => Ok(Signal::Set(value)),
        Ok("add") => Ok(Signal::Add(value)),
        _ => Err(reject("signal_op", format!("is {op:?}, but must be 'set' or 'add'"))),
    }
}

pub(super) fn compare_of(compare: &Any<'_>) -> PyResult<Compare> {
    match compare.extract::<PyBackedStr>().as_deref() {
        Ok("==") => Ok(Compare::Equal),
        Ok("!=") => Ok(Compare::NotEqual),
        Ok("<") => Ok(Compare::Less),
        Ok("<=") => Ok(Compare::LessOrEqual),
        Ok(">") => Ok(Compare::Greater),
        Ok(">=") => Ok(Compare::GreaterOrEqual),
        _ => {
            let choices = "'==', '!=', '<', '<=', '>' or '>='";
            Err(reject("compare", format!("is {compare:?}, but must be {choices}")))
        }
    }
}
