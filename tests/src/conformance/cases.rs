//! Generates the cases of a run.

use std::{fmt, iter};

use comm::ReduceOp;
use fastrand::Rng;
use iccl_core::OpKind;

use super::batch::{self, Mode};
use super::call::Form;
use super::collective::{Collective, forms};
use super::counts::{self, Count};
use super::messages::{self, Message};
use super::operators::{self, Arithmetic};
use super::scaled::{self, Scales};
use super::{Checked, Suite, edges, invalid_arguments, pick, requests, rng_for, split, types};

type Check = fn(&Suite<'_>, &mut Rng) -> Checked;

pub(super) enum Case {
    Collective(CollectiveSpec),
    /// Every rank sends this much to every rank at once.
    Exchange(Count),
    Named(&'static str, Check),
}

const FIXED: &[(&str, Check)] = &[
    ("known results", edges::known_results),
    ("a late rank at a barrier", edges::late_barrier),
    ("overlapping input blocks", edges::overlapping_inputs),
    ("owned buffers", edges::owned_buffers),
    ("scaled sums", scaled::every_type),
    ("invalid arguments", invalid_arguments::check),
    ("tags out of order", messages::tags_out_of_order),
    ("receives from any rank", messages::from_any),
    ("messages of unknown length and tag", super::probes::unknown_messages),
    ("messages beside collectives", messages::beside_collectives),
    ("waits that are woken", requests::waits),
    ("a wait for any request", requests::any_of_two),
    ("cancelled receives", requests::cancelling),
    ("hundreds of calls at once", |suite, rng| mixture(suite, 200, 300, rng)),
    ("records", types::records),
    ("bools", types::bools),
    ("single values", types::single_values),
    ("gathers into a Vec", types::gathers_into_vecs),
    ("bitwise and indexed reductions", operators::bitwise_and_indexed),
    ("scans", operators::scans),
];

const MIXTURE: Case = Case::Named("a mixture", |suite, rng| mixture(suite, 12, usize::MAX, rng));

/// The specification of a collective. Fields that are `None` are chosen at random.
#[derive(Clone, Copy)]
pub(super) struct CollectiveSpec {
    pub form: Form,
    pub arithmetic: Option<Arithmetic>,
    pub root: Option<usize>,
    pub count: Option<Count>,
}

impl CollectiveSpec {
    pub(super) fn any(form: Form) -> Self {
        Self { form, arithmetic: None, root: None, count: None }
    }

    pub(super) fn draw(self, suite: &Suite<'_>, rng: &mut Rng) -> Collective {
        let Self { form, arithmetic, root, count } = self;
        let (dtype, mut op) = arithmetic.unwrap_or_else(|| operators::any(form.kind, rng));
        let root = root.unwrap_or(rng.usize(..suite.comm.size()));
        let count = count.unwrap_or_else(|| pick(&counts::interesting(form.kind, suite), rng));
        let (count, seed, mut scales) = (count.of(dtype), rng.u64(..), None);
        // Where the operator is open, a scaled sum is as likely as any other.
        if arithmetic.is_none()
            && form.kind.is_reduction()
            && dtype.indexed_value().is_none()
            && rng.usize(..=ReduceOp::ALL.len()) == 0
        {
            (op, scales) = (ReduceOp::Sum, Some(Scales::draw(dtype, suite, rng)));
        }
        Collective { form, dtype, op, scales, root, count, seed, given: None }
    }
}

pub(super) fn list(suite: &Suite<'_>) -> Vec<Case> {
    let options = suite.options;
    let rng = &mut rng_for(options.seed, []);
    let mut drawn = draw(suite, rng);
    if let Some(wanted) = options.cases {
        drawn = drawn
            .into_iter()
            .chain(iter::repeat_with(|| draw(suite, rng)).flatten())
            .take(wanted)
            .collect();
    }
    let splits = match suite.depth {
        0 if options.full => 8,
        0 => 2,
        1 => 1,
        _ => 0,
    };
    // A split communicator runs only a sample of the fixed cases too.
    let fixed = FIXED.iter().filter(|_| suite.depth == 0 || rng.u8(..4) == 0);
    let mut cases: Vec<_> = fixed.map(|&(name, check)| Case::Named(name, check)).collect();
    cases.extend(iter::repeat_with(|| Case::Named("a split", split::check)).take(splits));
    cases.extend((suite.depth == 0).then_some(Case::Named("a split by host", split::by_host)));
    cases.extend(drawn);
    cases
}

/// Returns the random cases, shuffled so that any prefix is a fair sample and each call follows
/// many kinds of others.
fn draw(suite: &Suite<'_>, rng: &mut Rng) -> Vec<Case> {
    let (is_full, mut specs) = (suite.options.full, Vec::new());
    for forms in forms().chunk_by(|a, b| a.kind == b.kind) {
        let kind = forms[0].kind;
        // The two scans have the same plans, so by default they share the counts.
        let step = if kind.is_scan() && !is_full { 2 } else { 1 };
        let counts = counts::interesting(kind, suite).into_iter().map(Some);
        let counts = counts.skip(kind as usize % step).step_by(step);
        let roots = (0..if kind.is_rooted() { suite.comm.size() } else { 1 }).map(Some);
        let mut arithmetics = Vec::from_iter(operators::common(kind).map(Some));
        let special = operators::special().filter(|_| kind.is_reduction()).map(Some);
        match (is_full, kind) {
            (true, _) => arithmetics.extend(special),
            // The fixed cases, and those that leave the operator open, sample the rest.
            (false, OpKind::Scan | OpKind::ExclusiveScan) => arithmetics.clear(),
            (false, _) => {}
        }
        let arithmetics = arithmetics.into_iter();
        let by_root =
            |spec: CollectiveSpec| roots.clone().map(move |root| CollectiveSpec { root, ..spec });
        let specs_of_forms = forms.iter().copied().map(CollectiveSpec::any);
        if is_full {
            for spec in specs_of_forms
                .flat_map(|spec| counts.clone().map(move |count| CollectiveSpec { count, ..spec }))
            {
                specs.extend(by_root(spec));
                specs.extend(
                    arithmetics.clone().map(|arithmetic| CollectiveSpec { arithmetic, ..spec }),
                );
            }
        } else {
            let mut any = || CollectiveSpec::any(pick(forms, rng));
            specs.extend(specs_of_forms.flat_map(by_root));
            specs.extend(counts.map(|count| CollectiveSpec { count, ..any() }));
            specs.extend(arithmetics.map(|arithmetic| CollectiveSpec { arithmetic, ..any() }));
        }
    }
    let mut cases: Vec<_> = specs.into_iter().map(Case::Collective).collect();
    cases.extend(counts::interesting(OpKind::Send, suite).into_iter().map(Case::Exchange));
    cases.extend(iter::repeat_with(|| MIXTURE).take(if is_full { 1000 } else { 40 }));
    rng.shuffle(&mut cases);
    cases
}

impl Case {
    /// Runs the case. All ranks must draw the same numbers from `rng`.
    pub(super) fn run(&self, suite: &Suite<'_>, rng: &mut Rng) -> Checked {
        match self {
            Self::Collective(spec) => run_alone(&spec.draw(suite, rng), suite, rng),
            Self::Exchange(count) => messages::exchange(suite, *count, rng),
            Self::Named(_, check) => check(suite, rng),
        }
    }
}

/// Runs one collective. Each rank picks its own mode.
pub(super) fn run_alone(collective: &Collective, suite: &Suite<'_>, rng: &mut Rng) -> Checked {
    let own = &mut rng_for(rng.u64(..), [suite.comm.rank()]);
    let mode = if own.bool() { Mode::Blocking } else { pick(Mode::ALL, own) };
    batch::run(suite.comm, vec![collective.call(suite)], mode, own)
}

/// Runs `steps` collectives and rounds of messages as one batch. None has more than `max_count`
/// elements.
fn mixture(suite: &Suite<'_>, steps: usize, max_count: usize, rng: &mut Rng) -> Checked {
    let (rank, size) = (suite.comm.rank(), suite.comm.size());
    let mode = pick(if steps > 100 { Mode::concurrent(suite) } else { Mode::ALL }, rng);
    let is_concurrent = Mode::concurrent(suite).contains(&mode);
    let barrier = Form { kind: OpKind::Barrier, is_vector: false, in_place: false };
    let forms = [forms(), vec![barrier]].concat();
    let lengths = counts::interesting(OpKind::Send, suite);
    let mut calls = Vec::new();
    for _ in 0..steps {
        if rng.u8(..3) == 0 {
            let collective = CollectiveSpec::any(pick(&forms, rng)).draw(suite, rng);
            let count = collective.count.min(max_count);
            calls.push(Collective { count, ..collective }.call(suite));
            continue;
        }
        for _ in 0..size {
            let (from, to) = (rng.usize(..size), rng.usize(..size));
            let mut message = Message::draw(from, to, pick(&lengths, rng), rng);
            // Only a small send is guaranteed to return before its receive is posted.
            let waits_for_itself = from == to && !is_concurrent;
            message.count = message.count.min(if waits_for_itself { 8 } else { max_count });
            calls.extend(message.calls(suite));
        }
    }
    let own = &mut rng_for(rng.u64(..), [rank]);
    if is_concurrent {
        calls = messages::reorder(calls, own);
    }
    batch::run(suite.comm, calls, mode, own)
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Collective(_) => "one collective",
            Self::Exchange(_) => "messages between all ranks",
            Self::Named(name, _) => name,
        })
    }
}
