//! The conformance suite: every operation against a plain reference, through the public API alone.
//!
//! All ranks draw the same `cases` from the seed. Inputs are also a function of the seed, so each
//! rank computes its expected results locally, and no expected value passes through the library.
//!
//! - `collective` and `messages` turn a case into `call`s, which a `batch` submits in one of the
//!   API's modes. Each call has its own `memory` with guard bytes, all of which is compared.
//! - `inputs` makes the values, `reference` reduces them, and `counts` picks the lengths. `scaled`
//!   makes the scales of scaled sums, and `operators` says which operators go with which types.
//! - `edges`, `invalid_arguments`, `probes`, `requests`, `types` and `split` are the hand-written
//!   cases.

mod batch;
mod call;
mod cases;
mod collective;
mod counts;
mod edges;
mod inputs;
mod invalid_arguments;
mod memory;
mod messages;
mod number;
mod operators;
mod probes;
mod reference;
mod requests;
mod scaled;
mod split;
mod types;

use std::fmt;

use comm::Communicator;
use fastrand::Rng;

use self::memory::Location;
use self::reference::Nodes;

/// What to check. Every rank passes the same.
#[derive(Clone, Debug, Default, clap::Args)]
pub struct Options {
    /// Decides the sample and all inputs
    #[arg(long, default_value_t)]
    pub seed: u64,
    /// Draw this many cases besides the fixed ones [default: enough to have every form at every
    /// root, every operation at every count, and every number with every arithmetic operator]
    #[arg(long, value_name = "N")]
    pub cases: Option<usize>,
    /// Cross every form and count with every type and operator, and with every root
    #[arg(long, conflicts_with = "cases")]
    pub full: bool,
    /// Run only the case with this number
    #[arg(long, value_name = "NUMBER")]
    pub only: Option<usize>,
    /// Each rank's host, such as 0,1,0,1, which decides the order of a reduction [default: one host]
    #[arg(long, value_delimiter = ',')]
    pub hosts: Vec<usize>,
    /// Another library reduces, in an order and a precision of its own. Inputs are then exact in any
    /// order, and the mean of n floats may be off by n + 2 roundings of their mean magnitude.
    /// 8-bit floats must still be rounded only once
    #[arg(long)]
    pub foreign_arithmetic: bool,
    /// Put most buffers on the rank's device, if it has one, and order the calls as streams need
    #[arg(long)]
    pub devices: bool,
}

/// Prints as the flags that select the same cases.
impl fmt::Display for Options {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let hosts: Vec<_> = self.hosts.iter().map(usize::to_string).collect();
        let flags = [
            self.cases.map(|cases| format!("--cases {cases}")),
            self.full.then(|| "--full".into()),
            (!hosts.is_empty()).then(|| format!("--hosts {}", hosts.join(","))),
            self.foreign_arithmetic.then(|| "--foreign-arithmetic".into()),
            self.devices.then(|| "--devices".into()),
            self.only.map(|number| format!("--only {number}")),
        ];
        write!(f, "--seed {}", self.seed)?;
        flags.iter().flatten().try_for_each(|flag| write!(f, " {flag}"))
    }
}

/// What went wrong, with the outermost context first.
pub type Failure = Box<dyn std::error::Error + Send + Sync>;

type Checked<T = ()> = Result<T, Failure>;

/// Runs the suite as one rank of `comm`, and returns the number of cases once all ranks have passed.
///
/// # Errors
///
/// The first failure, with the flags that reproduce it. The communicator is then aborted.
pub fn run(comm: &Communicator, options: &Options) -> Result<usize, Failure> {
    let (rank, size) = (comm.rank(), comm.size());
    let labels = if options.hosts.is_empty() { vec![0; size] } else { options.hosts.clone() };
    if labels.len() != size {
        return Err(format!("--hosts has {} entries for {size} ranks", labels.len()).into());
    }
    let suite = Suite { comm, options, nodes: Nodes::new(labels), depth: 0 };
    suite.run().map_err(|(only, failure)| {
        let flags = Options { only, ..options.clone() };
        format!("rank {rank}: {failure}\nreproduce on {size} ranks: iccl-conformance {flags}")
            .into()
    })
}

/// The suite on one communicator.
struct Suite<'a> {
    comm: &'a Communicator,
    options: &'a Options,
    nodes: Nodes,
    /// How many splits lie between the world and `comm`.
    depth: usize,
}

impl Suite<'_> {
    /// Returns where this rank keeps the buffers of the call with `seed`. Ranks of one vendor
    /// choose alike.
    fn location(&self, seed: u64) -> Location {
        match self.comm.device().vendor() {
            None => Location::Unstated,
            Some(vendor)
                if self.options.devices
                    && rng_for(seed, [7, 7, 7, vendor as usize]).u8(..8) > 0 =>
            {
                Location::Device(self.comm.device())
            }
            Some(_) => Location::Host,
        }
    }

    /// Runs the cases. An error includes the number of the case that failed.
    fn run(&self) -> Result<usize, (Option<usize>, Failure)> {
        let Options { seed, only, .. } = *self.options;
        let cases = cases::list(self);
        if only.is_some_and(|only| only >= cases.len()) {
            return Err((None, format!("the cases are 0 to {}", cases.len() - 1).into()));
        }
        let chosen = only.map_or(0..cases.len(), |only| only..only + 1);
        for number in chosen.clone() {
            let case = &cases[number];
            case.run(self, &mut rng_for(seed, [number])).map_err(|failure| {
                self.comm.abort();
                (Some(number), format!("case {number} ({case}): {failure}").into())
            })?;
        }
        self.comm.barrier().map_err(|error| (only, error.into()))?;
        Ok(chosen.len())
    }
}

/// Returns a generator that depends only on `seed` and `path`, and so is the same on every rank.
fn rng_for<const N: usize>(seed: u64, path: [usize; N]) -> Rng {
    let step = |seed, index: &usize| Rng::with_seed(seed).u64(..).wrapping_add(*index as u64);
    Rng::with_seed(path.iter().fold(seed, step)).fork()
}

fn pick<T: Clone>(choices: &[T], rng: &mut Rng) -> T {
    choices[rng.usize(..choices.len())].clone()
}

fn expect_eq<T: PartialEq + fmt::Debug>(what: &str, found: T, expected: T) -> Checked {
    if found == expected {
        Ok(())
    } else {
        Err(format!("{what} is {found:?}, but must be {expected:?}").into())
    }
}
