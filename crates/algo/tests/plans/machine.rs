//! Interprets plans over simulated transports that buffer no more than the plans say they need.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::rc::{Rc, Weak};

use iccl_algo::{Algorithm, BufferKind, ChunkRef, ChunkSchedule, Chunking, Plan, Source, Step};
use iccl_core::transport::{Credits, credits};
use iccl_core::{Op, OpKind, Topology};
use iccl_reduce::Form;

use crate::call::{self, Call, Symbol};

/// Panics unless `algorithm` gives `call` the right result with chunks of `chunk` elements.
pub(crate) fn check(call: &Call, algorithm: Algorithm, topology: &Topology, chunk: usize) {
    let plan = |rank| algorithm.plan(call.kind, call.root, rank, topology).unwrap();
    println!("{algorithm:?}, chunks of {chunk}, {call:?}, nodes {:?}", topology.nodes());
    check_plans(call, &Vec::from_iter((0..topology.size()).map(plan)), topology, chunk);
}

pub(crate) fn check_plans(call: &Call, plans: &[Plan], topology: &Topology, chunk: usize) {
    check_with_credits(call, plans, topology, chunk, Credits::MIN);
}

/// The most bytes that a rank sends to other nodes while none arrive, and its credits, with chunks
/// of one element.
pub(crate) fn most_in_flight(
    call: &Call,
    plans: &[Plan],
    topology: &Topology,
    credits: Credits,
) -> (usize, usize) {
    let ops: Vec<_> = (0..plans.len()).map(|rank| call.op(rank)).collect();
    let widest = if plans[0].widens { Form::Partial } else { Form::Element };
    let chunk_bytes = Chunking::width(&ops[0], widest);
    let mut transports = Transports::new(topology, plans[0].load * chunk_bytes, credits);
    transports.is_network_stalled = true;
    let rank = |rank| Rank::new(call, rank, &ops[rank], &plans[rank], chunk_bytes);
    let mut ranks: Vec<_> = (0..plans.len()).map(rank).collect();
    while ranks.iter_mut().fold(false, |moved, rank| rank.run(&mut transports) | moved) {}
    let between_nodes = transports.unreleased.iter().filter(|((_, is_local), _)| !is_local);
    let bytes = between_nodes.map(|(_, sent)| sent.iter().map(|message| message.bytes).sum());
    (bytes.max().unwrap_or(0), transports.credit_bytes * credits.multiple())
}

/// As [`check_plans`], with `credits` between nodes.
pub(crate) fn check_with_credits(
    call: &Call,
    plans: &[Plan],
    topology: &Topology,
    chunk: usize,
    credits: Credits,
) {
    let parameters = |plan: &Plan| (plan.slices, plan.passes, plan.load, plan.widens);
    assert!(
        plans.iter().all(|plan| parameters(plan) == parameters(&plans[0])),
        "ranks cut differently"
    );
    let ops: Vec<_> = (0..plans.len()).map(|rank| call.op(rank)).collect();
    let widest = if plans[0].widens { Form::Partial } else { Form::Element };
    let chunk_bytes = chunk * Chunking::width(&ops[0], widest);
    let mut transports = Transports::new(topology, plans[0].load * chunk_bytes, credits);
    let rank = |rank| Rank::new(call, rank, &ops[rank], &plans[rank], chunk_bytes);
    let mut ranks: Vec<_> = (0..plans.len()).map(rank).collect();

    // Each rank runs as far ahead as it can, which puts the most load on the transports.
    while ranks.iter_mut().fold(false, |moved, rank| rank.run(&mut transports) | moved) {}
    assert!(ranks.iter().all(Rank::is_done), "deadlock");
    assert!(transports.queues.values().all(VecDeque::is_empty), "a message was never received");
    for rank in &ranks {
        let expected = call.expected(&ops, rank.rank, topology);
        assert!(rank.memory[rank.output.clone()] == expected, "wrong output on rank {}", rank.rank);
        if call.kind == OpKind::Barrier {
            assert!(rank.heard_of.iter().all(|&heard| heard), "rank {} left early", rank.rank);
        }
    }
}

struct Message {
    values: Vec<Symbol>,
    form: Form,
    bytes: usize,
    heard_of: Vec<bool>,
}

struct Transports<'a> {
    topology: &'a Topology,
    credit_bytes: usize,
    /// Between nodes, they multiply `credit_bytes`.
    network_credits: Credits,
    /// Whether messages between nodes never arrive.
    is_network_stalled: bool,
    /// By sender and receiver.
    queues: HashMap<(usize, usize), VecDeque<Rc<Message>>>,
    /// The unreleased messages, by sender and by whether the transport is within a node. Credits
    /// come back in order.
    unreleased: HashMap<(usize, bool), VecDeque<Rc<Message>>>,
}

impl<'a> Transports<'a> {
    fn new(topology: &'a Topology, tick_bytes: usize, network_credits: Credits) -> Self {
        Self {
            topology,
            credit_bytes: 2 * tick_bytes,
            network_credits,
            is_network_stalled: false,
            queues: HashMap::new(),
            unreleased: HashMap::new(),
        }
    }

    /// Returns the message if there is room for it. It has several owners until all have received it.
    fn send(&mut self, from: usize, to: &[usize], message: Message) -> Option<Weak<Message>> {
        let is_local = |peer| self.topology.node_of(peer) == self.topology.node_of(from);
        assert!(to.iter().all(|&peer| peer != from && is_local(peer) == is_local(to[0])));
        assert!(message.bytes <= self.credit_bytes / 2, "a message is too long");
        let sent = self.unreleased.entry((from, is_local(to[0]))).or_default();
        while sent.front().is_some_and(|oldest| Rc::strong_count(oldest) == 1) {
            sent.pop_front();
        }
        let held: usize = sent.iter().map(|message| message.bytes).sum();
        let queued = |&peer| self.queues.get(&(from, peer)).map_or(0, VecDeque::len);
        let multiple = if is_local(to[0]) { 1 } else { self.network_credits.multiple() };
        if held + message.bytes > multiple * self.credit_bytes
            || to.iter().any(|p| queued(p) == multiple * credits::MESSAGES)
        {
            return None;
        }
        let message = Rc::new(message);
        for &peer in to {
            // A stalled message goes to a queue that nobody reads.
            let is_stalled = self.is_network_stalled && !is_local(peer);
            let peer = if is_stalled { from } else { peer };
            self.queues.entry((from, peer)).or_default().push_back(Rc::clone(&message));
        }
        sent.push_back(Rc::clone(&message));
        Some(Rc::downgrade(&message))
    }

    fn queue(&mut self, from: usize, to: usize) -> &mut VecDeque<Rc<Message>> {
        self.queues.entry((from, to)).or_default()
    }
}

struct Rank<'a> {
    rank: usize,
    op: &'a Op,
    plan: &'a Plan,
    chunking: Chunking,
    /// A symbol for each byte. A partial fills all of its bytes.
    memory: Vec<Symbol>,
    input: Range<usize>,
    output: Range<usize>,
    scratch: Range<usize>,
    heard_of: Vec<bool>,
    /// The messages that the plan allows to be sent with zero copy, and where they lie.
    zero_copy: Vec<(Weak<Message>, Range<usize>)>,
    tick: usize,
    step: usize,
}

impl<'a> Rank<'a> {
    fn new(call: &Call, rank: usize, op: &'a Op, plan: &'a Plan, chunk_bytes: usize) -> Self {
        let (chunking, (input, output)) =
            (Chunking::new(op, plan, chunk_bytes), call.layout(op, rank));
        let end = input.end.max(output.end);
        let scratch = end..end + chunking.scratch_bytes(op, plan);
        let mut memory = vec![0; scratch.end];
        for (index, cell) in memory[input.clone()].iter_mut().enumerate() {
            *cell = call::input(rank, index);
        }
        let heard_of = (0..call.size).map(|peer| peer == rank).collect();
        Self {
            rank,
            op,
            plan,
            chunking,
            memory,
            input,
            output,
            scratch,
            heard_of,
            zero_copy: Vec::new(),
            tick: 0,
            step: 0,
        }
    }

    fn is_done(&self) -> bool {
        self.tick == self.chunking.ticks(self.plan)
    }

    fn run(&mut self, transports: &mut Transports<'_>) -> bool {
        let before = (self.tick, self.step);
        while !self.is_done() {
            self.step = self.chunking.next_step(self.plan, self.tick, self.step);
            let Some((stage, step)) = self.plan.steps.get(self.step) else {
                self.tick += 1;
                self.step = 0;
                continue;
            };
            let round = self.chunking.round(self.tick, *stage);
            if round.is_some_and(|round| !self.execute(step, round, transports)) {
                break;
            }
            self.step += 1;
        }
        before != (self.tick, self.step)
    }

    fn execute(&mut self, step: &Step, round: usize, transports: &mut Transports<'_>) -> bool {
        let (chunk, form) = (step.chunk(), step.chunk().buffer.form());
        let range = self.range(chunk, round);
        if range.is_empty() && round > 0 {
            return true;
        }
        let values = match step {
            Step::Send { to, .. } => {
                let (values, heard_of) = (self.read(chunk, round), self.heard_of.clone());
                let message = Message { values, form, bytes: range.len(), heard_of };
                let Some(sent) = transports.send(self.rank, to, message) else { return false };
                let is_callers = matches!(chunk.buffer, BufferKind::Input | BufferKind::Output);
                if is_callers && self.plan.keeps_what_it_sends {
                    self.zero_copy.push((sent, range));
                }
                return true;
            }
            Step::Recv { from, .. } if transports.queue(*from, self.rank).is_empty() => {
                return false;
            }
            Step::Recv { from, .. } => self.take(*from, form, transports),
            Step::Copy { from, .. } => self.read(from, round),
            Step::Reduce { sources, .. } if sources.is_empty() => {
                assert_eq!(form, Form::Element);
                vec![call::identity(); range.len()]
            }
            Step::Reduce { sources, form: read, .. } => {
                let is_missing = |source: &Source| matches!(*source, Source::Peer(peer) if transports.queue(peer, self.rank).is_empty());
                if sources.iter().any(is_missing) {
                    return false;
                }
                let operands = sources.iter().map(|source| match source {
                    Source::Local(chunk) => self.read(chunk, round),
                    Source::Peer(peer) => self.take(*peer, *read, transports),
                });
                let reduced = operands.reduce(|left, right| {
                    assert_eq!(left.len(), right.len());
                    left.into_iter().zip(right).map(|(a, b)| call::combine(a, b)).collect()
                });
                let finish = |sum| if form == Form::Element { call::rounded(sum) } else { sum };
                reduced.unwrap().into_iter().map(finish).collect()
            }
        };
        assert_ne!(chunk.buffer, BufferKind::Input);
        self.zero_copy.retain(|(message, _)| message.strong_count() > 1);
        let is_overwritten = |sent: &Range<usize>| sent.start < range.end && range.start < sent.end;
        // A copy of a chunk to itself, in place, writes nothing.
        let writes = !matches!(step, Step::Copy { from, .. } if self.range(from, round) == range);
        assert!(
            !(writes && self.zero_copy.iter().any(|(_, sent)| is_overwritten(sent))),
            "{step:?} overwrites an unread message"
        );
        let width = Chunking::width(self.op, form);
        let bytes = values.into_iter().flat_map(|value| std::iter::repeat_n(value, width));
        self.memory[range].copy_from_slice(&Vec::from_iter(bytes));
        true
    }

    fn take(&mut self, from: usize, form: Form, transports: &mut Transports<'_>) -> Vec<Symbol> {
        let message = transports.queue(from, self.rank).pop_front().unwrap();
        assert_eq!(message.form, form);
        for (mine, theirs) in self.heard_of.iter_mut().zip(&message.heard_of) {
            *mine |= theirs;
        }
        message.values.clone()
    }

    fn read(&self, chunk: &ChunkRef, round: usize) -> Vec<Symbol> {
        let values = self.memory[self.range(chunk, round)]
            .chunks(Chunking::width(self.op, chunk.buffer.form()));
        values
            .map(|bytes| if bytes.iter().all(|&byte| byte == bytes[0]) { bytes[0] } else { 0 })
            .collect()
    }

    fn range(&self, chunk: &ChunkRef, round: usize) -> Range<usize> {
        let bytes = self.chunking.locate(self.op, self.plan, chunk, round).bytes;
        let buffer = match chunk.buffer {
            BufferKind::Input => &self.input,
            BufferKind::Output => &self.output,
            _ => &self.scratch,
        };
        if bytes.is_empty() {
            return 0..0;
        }
        assert!(bytes.end <= buffer.len(), "{chunk:?} is out of bounds");
        buffer.start + bytes.start..buffer.start + bytes.end
    }
}
