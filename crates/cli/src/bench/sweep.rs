//! Runs all the cases that the options ask for, on one rank.

use comm::{Communicator, ReduceOp, Result};

use crate::bench::buffers::Buffers;
use crate::bench::calls::Workload;
use crate::bench::case::{CallArguments, Case, Root};
use crate::bench::operation::{Kind, Operation};
use crate::bench::options::{Options, Roots};
use crate::bench::report::{Measurement, Report, Row, Run};
use crate::bench::{check, timing};

/// Measures every case, with rank 0 reporting. Returns the exit status.
pub(crate) fn run(world: &Communicator, options: &Options, join_ms: f64) -> Result<u8> {
    let color = options.variables.split.map(|split| split.group_of(world.rank()));
    let group = if color.is_some() { world.split(color, 0)? } else { None };
    let comm = group.as_ref().unwrap_or(world);
    options.check(comm.size())?;
    let largest = options.size_range().1;
    let buffers = (0..options.agg_iters)
        .map(|_| Buffers::new(largest, comm.device(), options))
        .collect::<Result<_>>()?;
    let mut sweep = Sweep { comm, options, buffers, wrong: 0, checks: 0 };
    let run = Run::new(world, options, color.unwrap_or(0), join_ms)?;
    let mut report = (world.rank() == 0).then(|| Report::open(run, options)).transpose()?;

    let mut outcome = sweep.run(|row| report.as_mut().map_or(Ok(()), |report| report.add(row)));
    if outcome.is_ok() && group.is_some() {
        let of_group = if comm.rank() == 0 { sweep.wrong } else { 0 };
        outcome = check::total_wrong(world, of_group).map(|wrong| sweep.wrong = wrong);
    }
    let is_fast_enough =
        report.as_ref().and_then(|report| options.variables.accepts_busbw(report.avg_busbw()));
    let closed = report.map_or(Ok(()), |report| report.close(sweep.wrong, outcome.as_ref().err()));
    outcome.and(closed)?;
    // If a rank exited with a failure now, the launcher would terminate rank 0 in the middle of its
    // report.
    world.barrier()?;
    Ok((sweep.wrong != 0 || is_fast_enough == Some(false)).into())
}

struct Sweep<'a> {
    comm: &'a Communicator,
    options: &'a Options,
    buffers: Vec<Buffers>,
    wrong: u64,
    /// The number of checked iterations so far. Each has its own data, so that none can pass with
    /// an earlier one's output.
    checks: usize,
}

impl Sweep<'_> {
    fn run(&mut self, mut report: impl FnMut(Row) -> Result<()>) -> Result<()> {
        let Self { comm, options, .. } = *self;
        for _ in (1..).take_while(|&cycle| options.run_cycles == 0 || cycle <= options.run_cycles) {
            for operation in options.operations(comm.size()) {
                let is_barrier = operation.kind == Kind::Barrier;
                let limit = if is_barrier { 1 } else { usize::MAX };
                for arguments in self.arguments(operation).into_iter().take(limit) {
                    for bytes in options.sizes().take(limit) {
                        let bytes = if is_barrier { 0 } else { bytes };
                        let case = Case::new(comm, operation, arguments, bytes, options.awkward)?;
                        report(self.row(&case)?)?;
                    }
                }
            }
        }
        Ok(())
    }

    /// Each combination of the types, operators and roots that `operation` takes.
    fn arguments(&self, Operation { kind, .. }: Operation) -> Vec<CallArguments> {
        let operators = if kind.reduces() { self.options.operators() } else { vec![ReduceOp::Sum] };
        let roots = match self.options.root {
            _ if !kind.is_rooted() => vec![Root::Fixed(0)],
            Roots::One(root) => vec![Root::Fixed(root)],
            Roots::All => (0..self.comm.size()).map(Root::Fixed).collect(),
            Roots::Rotate => vec![Root::Rotating],
        };
        let mut combinations = Vec::new();
        for dtype in self.options.types() {
            for &op in operators.iter().filter(|&&op| kind.takes(dtype, op)) {
                combinations.extend(roots.iter().map(|&root| CallArguments { dtype, op, root }));
            }
        }
        combinations
    }

    fn row(&mut self, case: &Case) -> Result<Row> {
        for buffers in &mut self.buffers {
            buffers.unalign(case.dtype, self.options);
        }
        let out_of_place = self.measure(case, false)?;
        let in_place = case.operation.kind.has_in_place_form().then(|| self.measure(case, true));
        Ok(Row::new(case, out_of_place, in_place.transpose()?))
    }

    fn measure(&mut self, case: &Case, in_place: bool) -> Result<Measurement> {
        let Self { comm, options, .. } = *self;
        let mut workload = Workload { comm, case, in_place, buffers: &mut self.buffers };
        // Another case's bytes could be subnormal numbers here, which some CPUs reduce slowly.
        check::prepare(&mut workload, case.distinct_roots().start, options.seed)?;
        let timing = timing::measure(&mut workload, options)?;
        if options.check == 0 || case.operation.kind == Kind::Barrier {
            return Ok(Measurement::new(case, timing, None));
        }

        let mut own = 0;
        for _ in 0..options.check {
            self.checks += 1;
            own += check::count_wrong(&mut workload, check::hash(options.seed, self.checks, 0))?;
        }
        let wrong = check::total_wrong(comm, own)?;
        self.wrong = self.wrong.saturating_add(wrong);
        Ok(Measurement::new(case, timing, Some(wrong)))
    }
}
