//! The command line. Its flags are those of nccl-tests.

use std::ffi::OsString;
use std::iter;
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::BoolishValueParser;
use clap::error::ErrorKind;
use clap::parser::ValueSource;
use clap::{ArgAction, CommandFactory, FromArgMatches, Parser, ValueEnum};
use comm::{DataType, ReduceOp, Result};
use iccl_core::MAX_RANKS;

use crate::bench::experts::{MoeShape, Routing};
use crate::bench::nccl_tests::{self, Program, Variables, register_mode};
use crate::bench::operation::{Kind, Operation};
use crate::bench::values::{
    at_least, between, bytes, operations, operators, roots, seconds, step, types,
};
use crate::bench::{links, usage};

const DEFAULT_OPERATIONS: [&str; 6] =
    ["all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "sendrecv"];

/// The modes that print a table of their own.
const OTHER_TABLES: [&str; 2] = ["experts", "one_sided"];

const DEFAULT_SIZES: (usize, usize) = (8, 32 << 20);

/// Times collective operations and checks their results.
///
/// Run it by itself to start ranks on this host, or start it as every rank under a launcher. Sizes
/// take K, M or G as powers of 1024, and may have a fraction.
///
/// Through a link with the name of one of nccl-tests' programs, such as all_reduce_perf, it runs
/// that operation alone, and its defaults are -b 32M -e 32M -i 1M -n 20 and one rank.
#[derive(Debug, Parser)]
#[command(name = "iccl-bench", version, args_override_self = true, allow_negative_numbers = true)]
pub(crate) struct Options {
    /// The command line that these came from.
    #[arg(skip)]
    pub words: Vec<OsString>,

    /// The program of nccl-tests under whose name this one was started.
    #[arg(skip)]
    pub program: Option<Program>,

    #[arg(skip)]
    pub variables: Variables,

    /// What to measure: all, or any of all_reduce, reduce, broadcast, all_gather[_v], gather[_v],
    /// scatter[_v], reduce_scatter[_v], all_to_all[_v], scan, barrier, sendrecv, pingpong
    #[arg(value_name = "OPERATION", value_delimiter = ',', value_parser = operations)]
    #[arg(default_values = DEFAULT_OPERATIONS)]
    #[allow(rustdoc::broken_intra_doc_links, reason = "this is help text")]
    operations: Vec<&'static [Operation]>,

    /// Ranks to start if there is no launcher [default: one per core, from 2 to 8]
    #[arg(long, value_name = "N", value_parser = between(1, MAX_RANKS as u64))]
    pub ranks: Option<usize>,

    /// The first size [default: 8]
    #[arg(short = 'b', long, value_name = "SIZE", value_parser = bytes)]
    minbytes: Option<usize>,

    /// The largest size [default: 32M]
    #[arg(short = 'e', long, value_name = "SIZE", value_parser = bytes)]
    maxbytes: Option<usize>,

    /// Add this much to get the next size, unless -f is above 1
    #[arg(short = 'i', long, value_name = "SIZE", value_parser = step)]
    stepbytes: Option<usize>,

    /// Multiply by this to get the next size [default: 2, or 4 without -b and -e]
    #[arg(short = 'f', long, value_name = "N", value_parser = at_least(1))]
    stepfactor: Option<usize>,

    /// Element types: all, or any of int8 to int64, uint8 to uint64, half, bfloat16, float, double,
    /// f8e4m3, f8e5m2
    #[arg(short = 'd', long, value_name = "TYPE", value_delimiter = ',', value_parser = types)]
    #[arg(default_value = "float")]
    datatype: Vec<&'static [DataType]>,

    /// Reduction operators: any of sum, prod, max, min, avg, or all for these five; for integers also
    /// and, or, xor
    #[arg(short = 'o', long, value_delimiter = ',', value_parser = operators, default_value = "sum")]
    op: Vec<&'static [ReduceOp]>,

    /// A rank, `all` for a row per root, or `rotate` for the next root in each iteration
    #[arg(short = 'r', long, value_parser = roots, default_value = "0")]
    pub root: Roots,

    /// Iterations in a timed round [default: as many as take a few milliseconds]
    #[arg(short = 'n', long, value_name = "N", value_parser = at_least(1))]
    pub iters: Option<usize>,

    /// Timed rounds, whose median is reported [default: 5, or 1 with -n]. With --links, the number
    /// of partners that each host is measured with [default: all up to 32 hosts, and 16 above]
    #[arg(long, value_name = "N", value_parser = between(1, 1_000_000))]
    pub rounds: Option<usize>,

    /// Iterations before the timed ones
    #[arg(short = 'w', long = "warmup_iters", value_name = "N", default_value_t = 1)]
    pub warmup_iters: usize,

    /// Calls per iteration; they run as one group, each on its own buffers
    #[arg(short = 'm', long = "agg_iters", value_name = "N", value_parser = between(1, 65_536))]
    #[arg(default_value_t = 1)]
    pub agg_iters: usize,

    /// Times to run the whole sweep; 0 is for ever
    #[arg(short = 'N', long = "run_cycles", value_name = "N", default_value_t = 1)]
    pub run_cycles: u64,

    /// Checked iterations after the timed ones, each on fresh data
    #[arg(short = 'c', long, value_name = "N", default_value_t = 1)]
    pub check: u64,

    /// The seed for the data that is checked
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub seed: u64,

    /// The synchronisation between iterations
    #[arg(short = 'z', long, value_name = "N", default_value = "0")]
    pub blocking: Pacing,

    /// Which rank's time is reported
    #[arg(short = 'a', long, value_name = "N", default_value = "1")]
    pub average: Average,

    /// With 1, also time single iterations, and report their minimum, maximum, 99th percentile and
    /// coefficient of variation
    #[arg(short = 'I', long = "per_iter_timing", value_name = "0|1", default_value = "0")]
    #[arg(action = ArgAction::Set, value_parser = BoolishValueParser::new())]
    pub per_iter_timing: bool,

    /// Single iterations to run before those that -I reports
    #[arg(short = 'K', long = "per_iter_skip", value_name = "N", default_value_t = 0)]
    #[arg(conflicts_with_all = OTHER_TABLES)]
    pub per_iter_skip: usize,

    /// With 1, report the time that the CPU spends in a call, without the final wait for the device
    #[arg(short = 'C', long = "report_cputime", value_name = "0|1", default_value = "0")]
    #[arg(action = ArgAction::Set, value_parser = BoolishValueParser::new())]
    #[arg(conflicts_with_all = OTHER_TABLES)]
    pub report_cputime: bool,

    /// With 1, end each row with the local date and time
    #[arg(short = 'S', long = "report_timestamps", value_name = "0|1", default_value = "0")]
    #[arg(action = ArgAction::Set, value_parser = BoolishValueParser::new())]
    #[arg(conflicts_with_all = OTHER_TABLES)]
    pub report_timestamps: bool,

    /// Start the buffers this many elements after an aligned address
    #[arg(short = 'u', long, value_name = "N", value_parser = between(0, 1 << 20))]
    #[arg(default_value_t = 0, conflicts_with_all = OTHER_TABLES)]
    pub unalign: usize,

    /// Fail if a call makes no progress for this long; 0 is never [default: INFINICCL_TIMEOUT]
    #[arg(short = 'T', long, value_name = "SECONDS", value_parser = seconds)]
    pub timeout: Option<Duration>,

    /// Write the results as JSON too; `-` prints them instead of the table
    #[arg(short = 'J', long = "output_file", visible_alias = "json", value_name = "FILE")]
    pub output_file: Option<PathBuf>,

    /// With 1, allocate the buffers from the library, so that local peers read them without a copy
    #[arg(short = 'R', long = "local_register", value_name = "0|1", default_value = "0")]
    #[arg(action = ArgAction::Set, value_parser = register_mode())]
    pub local_register: bool,

    /// Test unaligned data: make every count odd, and start host buffers one byte into a page
    #[arg(long)]
    pub awkward: bool,

    /// Rewrite host inputs before each iteration, and time each one separately after a barrier
    #[arg(long, conflicts_with = "blocking")]
    pub fresh: bool,

    /// Print which algorithm is used for which size, instead of measuring
    #[arg(long)]
    pub algorithms: bool,

    /// Time mixture-of-experts dispatch and combine instead: any of small, decode, prefill,
    /// training, or TxHxKxE for tokens per rank, hidden size, top-k and experts
    #[arg(long, value_name = "SHAPE", value_delimiter = ',', value_parser = MoeShape::parse)]
    #[arg(conflicts_with_all = ["operations", "datatype", "minbytes", "maxbytes", "output_file", "awkward", "fresh"])]
    pub experts: Vec<MoeShape>,

    /// How the tokens of --experts are routed to experts
    #[arg(long, value_delimiter = ',', default_value = "even", requires = "experts")]
    pub routing: Vec<Routing>,

    /// Time one-sided operations from rank 0 to rank 1 instead: latency, bandwidth and message rate
    #[arg(long, conflicts_with_all = ["operations", "datatype", "output_file", "awkward", "fresh", "experts"])]
    pub one_sided: bool,

    #[command(flatten)]
    pub links: links::Flags,

    #[command(flatten)]
    pub nccl_tests: nccl_tests::Flags,
}

/// How one size leads to the next.
#[derive(Clone, Copy)]
pub(crate) enum Step {
    Add(usize),
    Multiply(usize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Roots {
    One(usize),
    All,
    Rotate,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(crate) enum Pacing {
    /// Nothing
    #[value(name = "0")]
    BackToBack,
    /// A barrier, whose time is counted
    #[value(name = "1")]
    TimedBarrier,
    /// A wait for the device
    #[value(name = "2")]
    Synchronized,
    /// A barrier, whose time is not counted
    #[value(name = "3")]
    UntimedBarrier,
    /// An untimed barrier, after the input has been rewritten.
    #[value(skip)]
    Fresh,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(crate) enum Average {
    /// Rank 0's
    #[value(name = "0")]
    First,
    /// The mean of the ranks'
    #[value(name = "1")]
    Mean,
    /// The fastest rank's
    #[value(name = "2")]
    Min,
    /// The slowest rank's
    #[value(name = "3")]
    Max,
}

impl Options {
    /// Parses `words` for `iccl-bench`, or for `program`. After a mistake or `--help`, this prints
    /// a message and exits.
    pub(crate) fn new(words: Vec<OsString>, program: Option<Program>) -> Self {
        let mut command = Self::command();
        if let Some(program) = &program {
            // In nccl-tests, -V is not the version.
            command = command.bin_name(&program.name).disable_version_flag(true);
            command = command.mut_arg("device_cta_count", |flag| flag.short('V'));
        }
        let matches = command.try_get_matches_from_mut(&words).unwrap_or_else(|it| it.exit());
        let mut options = Self::from_arg_matches(&matches).unwrap_or_else(|it| it.exit());
        if let Some(Program { name, operation }) = &program {
            let is_given = |id: &&str| matches.value_source(id) == Some(ValueSource::CommandLine);
            if ["operations", "links"].iter().chain(&OTHER_TABLES).any(is_given) {
                let problem = format!("{name} runs only {operation}; use iccl-bench for the rest");
                command.error(ErrorKind::ArgumentConflict, problem).exit();
            }
            options.iters.get_or_insert(Program::ITERS);
        }
        Self { words, program, ..options }
    }

    /// The name under which the user started this program.
    pub(crate) fn name(&self) -> &str {
        self.program.as_ref().map_or("iccl-bench", |program| &program.name)
    }

    /// Whether standard output gets text, and not the JSON document.
    pub(crate) fn prints_text(&self) -> bool {
        self.output_file.as_ref().is_none_or(|path| path.as_os_str() != "-")
    }

    /// Rejects flags that contradict each other, or that cannot work in a world of `ranks` ranks.
    pub(crate) fn check(&self, ranks: usize) -> Result<()> {
        let (first, last) = self.size_range();
        let needs_two = self.operations.iter().any(|it| it.len() == 1 && !can_run(it[0], ranks));
        let types = self.types();
        let unsuited =
            self.operators().into_iter().find(|op| !types.iter().any(|&it| op.suits(it)));
        let names_scan = self.operations.iter().any(|it| it.len() == 1 && it[0].kind == Kind::Scan);
        let problem = if let Roots::One(root) = self.root
            && root >= ranks
        {
            format!("--root is {root}, but the ranks are 0 to {}", ranks - 1)
        } else if first > last {
            format!("--minbytes is {first}, but --maxbytes is only {last}")
        } else if let Some(op) = unsuited {
            format!("--op {op} needs integers, but --datatype names none")
        } else if names_scan && self.operators().iter().all(|&op| op == ReduceOp::Avg) {
            "a scan has no average, but --op names nothing else".into()
        } else if needs_two {
            "pingpong needs two ranks, but there is one".into()
        } else if self.one_sided && ranks == 1 {
            "--one-sided needs two ranks, but there is one".into()
        } else if self.run_cycles == 0 && self.output_file.is_some() {
            "--output_file is written at the end, which --run_cycles 0 never reaches".into()
        } else if self.per_iter_skip > 0 && !self.per_iter_timing {
            "--per_iter_skip needs --per_iter_timing 1".into()
        } else if self.links.links && self.rounds.is_some_and(|it| it < links::MIN_ROUNDS) {
            format!(
                "--links needs {} rounds to tell a slow host from a slow link",
                links::MIN_ROUNDS
            )
        } else if let Some(problem) = self.experts.iter().find_map(|shape| shape.problem(ranks)) {
            problem
        } else {
            return Ok(());
        };
        usage(problem)
    }

    /// What to measure. On one rank, `all` leaves out the ping-pong.
    pub(crate) fn operations(&self, ranks: usize) -> Vec<Operation> {
        if let Some(program) = &self.program {
            return vec![program.operation];
        }
        self.operations.concat().into_iter().filter(|&it| can_run(it, ranks)).collect()
    }

    pub(crate) fn types(&self) -> Vec<DataType> {
        self.datatype.concat()
    }

    pub(crate) fn operators(&self) -> Vec<ReduceOp> {
        self.op.concat()
    }

    pub(crate) fn rounds(&self) -> usize {
        self.rounds.unwrap_or(if self.iters.is_some() { 1 } else { 5 })
    }

    /// The first size and the limit. If only one is given, the other's default is clamped to it.
    pub(crate) fn size_range(&self) -> (usize, usize) {
        let (min, max) =
            if self.program.is_some() { (Program::BYTES, Program::BYTES) } else { DEFAULT_SIZES };
        let first = self.minbytes.unwrap_or(min.min(self.maxbytes.unwrap_or(max)));
        (first, self.maxbytes.unwrap_or(max.max(first)))
    }

    pub(crate) fn step(&self) -> Step {
        match (self.stepfactor, self.stepbytes) {
            (Some(factor @ 2..), _) => Step::Multiply(factor),
            (_, Some(bytes)) => Step::Add(bytes),
            _ if self.stepfactor.is_some() || self.program.is_some() => {
                Step::Add(Program::STEP_BYTES)
            }
            _ if self.minbytes.is_none() && self.maxbytes.is_none() => Step::Multiply(4),
            _ => Step::Multiply(2),
        }
    }

    pub(crate) fn sizes(&self) -> impl Iterator<Item = usize> {
        let (first, last) = self.size_range();
        let next = |&size: &usize| match self.step() {
            Step::Add(bytes) => size.checked_add(bytes),
            Step::Multiply(factor) => Some(size.checked_mul(factor)?.max(1)),
        };
        iter::successors(Some(first), next).take_while(move |&size| size <= last)
    }
}

fn can_run(operation: Operation, ranks: usize) -> bool {
    operation.kind != Kind::PingPong || ranks > 1
}
