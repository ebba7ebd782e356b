//! The conformance suite as a rank of whichever launcher starts it.

use std::process::ExitCode;

use clap::Parser;
use comm::Communicator;
use iccl_tests::conformance::{self, Failure, Options};

/// Checks every operation against a plain reference. Start it as the ranks of a job.
#[derive(Parser)]
struct Arguments {
    #[command(flatten)]
    options: Options,
}

fn main() -> ExitCode {
    match check(&Arguments::parse().options) {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => {
            // One write, so that the reports of several ranks do not mix.
            eprint!("{}", format!("iccl-conformance: {failure}\n").as_str());
            ExitCode::FAILURE
        }
    }
}

fn check(options: &Options) -> Result<(), Failure> {
    comm::init_logging()?;
    let world = Communicator::world()?;
    let cases = conformance::run(&world, options)?;
    if world.rank() == 0 {
        println!("passed {cases} cases on {} ranks of backend {}", world.size(), world.backend());
    }
    Ok(())
}
