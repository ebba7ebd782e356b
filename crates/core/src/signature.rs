//! The arguments of a call that all ranks must agree on, in the compact form that is sent with its
//! data.

use std::fmt;

use bytemuck::{Pod, Zeroable};

use crate::{DataType, Envelope, ExpertTag, Layout, Op, OpKind, ReduceOp};

const NO_OPERATOR: u8 = u8::MAX;

/// The bits of [`Fields::form`].
const VECTOR: u8 = 1;
const ANNOUNCED: u8 = 2;
const ON_DEVICES: u8 = 4;
const GROUPED: u8 = 8;
const CAPTURED: u8 = 16;
const SCALED: u8 = 32;

/// The low bits of [`Signature::count`] that hold the count. No memory has room for more elements.
const COUNT_BITS: u32 = 48;
const COUNT_MASK: u64 = (1 << COUNT_BITS) - 1;

/// A call's arguments in 16 bytes. Any bit pattern can be compared and printed.
// It is two whole words, since reading a word that was written byte by byte stalls a CPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Signature {
    /// The count, and above it the [`Layout`].
    count: u64,
    /// Packed [`Fields`].
    rest: u64,
}

#[derive(Clone, Copy)]
struct Fields {
    /// The root or the tag, mixed with the counts where every rank knows them all.
    detail: u32,
    kind: u8,
    form: u8,
    dtype: u8,
    reduce: u8,
}

impl Fields {
    #[inline(always)]
    fn pack(self) -> u64 {
        let bytes = [self.kind, self.form, self.dtype, self.reduce];
        u64::from(self.detail) << 32 | u64::from(u32::from_le_bytes(bytes))
    }
}

impl Signature {
    /// Like [`Self::of`], but for error messages: a receive is shown as a receive.
    pub fn for_display(op: &Op) -> Self {
        if op.kind == OpKind::Recv { Self::of(op).as_receive() } else { Self::of(op) }
    }

    /// The signature of `op`, which is the same on every rank. A receive has the signature of its
    /// send.
    #[inline(always)]
    pub fn of(op: &Op) -> Self {
        if let Some(announced) = op.announces {
            return announced;
        }
        let fields = Fields {
            detail: if op.kind.is_rooted() { op.peer.unwrap_or(0) as u32 } else { op.tag },
            kind: if op.kind.is_collective() { op.kind } else { OpKind::Send } as u8,
            form: if op.vector { VECTOR } else { 0 } | if op.scale.is_some() { SCALED } else { 0 },
            dtype: op.dtype as u8,
            reduce: op.reduce.map_or(NO_OPERATOR, |reduce| reduce as u8),
        };
        let count = u64::from(op.layout.0) << COUNT_BITS | op.count as u64;
        let signature = Self { count, rest: fields.pack() };
        if op.vector { signature.with_blocks(op) } else { signature }
    }

    fn with_blocks(self, op: &Op) -> Self {
        let (mut total, mut fields) = (0_u64, self.fields());
        if !self.has_pairwise_counts() {
            let blocks = op.input.blocks.iter().chain(&op.output.blocks);
            for count in blocks.flat_map(|blocks| blocks.ranges()).map(|range| range.len() as u64) {
                (total, fields.detail) = (total.wrapping_add(count), mix(fields.detail, count));
            }
        }
        Self { rest: fields.pack(), ..self }.with_count(total as usize)
    }

    #[inline]
    fn count_and_layout(&self) -> (u64, Layout) {
        (self.count & COUNT_MASK, Layout((self.count >> COUNT_BITS) as u16))
    }

    #[inline(always)]
    fn fields(&self) -> Fields {
        let [kind, form, dtype, reduce] = (self.rest as u32).to_le_bytes();
        Fields { detail: (self.rest >> 32) as u32, kind, form, dtype, reduce }
    }

    /// The signature of the barrier or empty message that checks this call for consistency. It does
    /// not match a call that runs without such a check. With `on_devices`, the ranks must also
    /// agree that the call is on device memory.
    pub fn announced(self, on_devices: bool) -> Self {
        let form = self.fields().form | ANNOUNCED | if on_devices { ON_DEVICES } else { 0 };
        Self { rest: Fields { form, ..self.fields() }.pack(), ..self }
    }

    /// This signature, marked as being in the same group as the next call to a vendor's library.
    pub fn grouped(self) -> Self {
        Self { rest: Fields { form: self.fields().form | GROUPED, ..self.fields() }.pack(), ..self }
    }

    /// This signature, marked as being captured in a graph.
    pub fn captured(self) -> Self {
        Self {
            rest: Fields { form: self.fields().form | CAPTURED, ..self.fields() }.pack(),
            ..self
        }
    }

    /// A hash of this signature that is never 0.
    pub fn digest(&self) -> u64 {
        u64::from(self.extend(0)) << 32 | u64::from(self.extend(1)) | 1
    }

    /// Whether a block's length is known only to its sender and its receiver. Each message of such
    /// a call then carries its block's: see [`Self::with_count`].
    #[inline]
    pub fn has_pairwise_counts(&self) -> bool {
        let Fields { form, kind, .. } = self.fields();
        form & VECTOR != 0 && kind != OpKind::AllGather as u8 && kind != OpKind::ReduceScatter as u8
    }

    /// This signature, with its count replaced by `count`.
    #[inline]
    pub fn with_count(self, count: usize) -> Self {
        Self { count: self.count & !COUNT_MASK | count as u64 & COUNT_MASK, ..self }
    }

    /// The envelope of a message from `sender` that has this signature.
    #[inline]
    pub fn envelope(&self, sender: usize) -> Envelope {
        let Fields { detail: tag, dtype, .. } = self.fields();
        // No rank sends an unknown type, and no receive's signature would equal this one.
        let dtype = DataType::VARIANTS.get(usize::from(dtype)).copied().unwrap_or(DataType::U8);
        let (count, layout) = self.count_and_layout();
        // A division would slow every receive from any rank.
        let len = if layout.unit() == 1 { count as usize } else { count as usize / layout.unit() };
        Envelope { sender, tag, len, dtype, layout }
    }

    /// This signature of a message, with the tag, the length and the type of `envelope`.
    #[inline]
    pub fn with_envelope(self, envelope: &Envelope) -> Self {
        let fields = Fields { detail: envelope.tag, dtype: envelope.dtype as u8, ..self.fields() };
        Self { rest: fields.pack(), ..self }.with_count(envelope.count())
    }

    /// The signature of a strict receive that matches this one, of a send.
    #[inline]
    pub fn without_hint(self) -> Self {
        let (count, layout) = self.count_and_layout();
        Self { count: u64::from(layout.without_hint().0) << COUNT_BITS | count, ..self }
    }

    /// The signature of a send, converted so that it prints as the matching receive.
    pub fn as_receive(self) -> Self {
        Self { rest: Fields { kind: OpKind::Recv as u8, ..self.fields() }.pack(), ..self }
    }

    /// Whether the call combines elements.
    #[inline]
    pub fn is_reduction(&self) -> bool {
        self.fields().reduce != NO_OPERATOR
    }

    /// The tag by which a message is matched. The tags of consistency checks and of collectives are
    /// distinct from the program's.
    #[inline]
    pub fn tag(&self) -> u64 {
        let Fields { detail, form, .. } = self.fields();
        let is_in_collective = self.count_and_layout().1 == Layout::OBJECT_OF_COLLECTIVE;
        u64::from(form & ANNOUNCED | u8::from(is_in_collective)) << 32 | u64::from(detail)
    }

    /// Adds this call to `history`, a digest of the calls before it.
    #[inline]
    pub fn extend(&self, history: u32) -> u32 {
        mix(mix(history, self.count), self.rest)
    }

    /// The operation's name, such as `all_to_all_v`.
    pub fn name(&self) -> String {
        let suffix = if self.fields().form & VECTOR == 0 { "" } else { "_v" };
        self.kind().map_or("an unknown call".into(), |kind| format!("{kind}{suffix}"))
    }

    fn kind(&self) -> Option<OpKind> {
        OpKind::ALL.get(usize::from(self.fields().kind)).copied()
    }
}

/// One round of a multiplicative hash. It catches accidents, not forgery.
#[inline]
pub(crate) fn mix(digest: u32, word: u64) -> u32 {
    let product = u128::from(word ^ u64::from(digest).rotate_left(29) ^ 0x2545_f491_4f6c_dd1d)
        * 0x9e37_79b9_7f4a_7c15;
    let folded = (product >> 64) as u64 ^ product as u64;
    (folded >> 32) as u32 ^ folded as u32
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name())?;
        let (count, layout) = self.count_and_layout();
        let Fields { detail, form, dtype, reduce, .. } = self.fields();
        let (Some(kind), Some(dtype)) = (self.kind(), DataType::VARIANTS.get(usize::from(dtype)))
        else {
            return Ok(());
        };
        if kind == OpKind::Barrier {
            return Ok(());
        }
        match (form & VECTOR != 0, self.has_pairwise_counts()) {
            (false, _) => write!(f, "({count} x {dtype}")?,
            (true, true) if count == 0 => write!(f, "({dtype}")?,
            (true, true) => write!(f, "({count} x {dtype} between the two")?,
            (true, false) => write!(f, "({count} x {dtype} in all, counts digest {detail:08x}")?,
        }
        write!(f, "{layout}")?;
        if let Some(reduce) = ReduceOp::VARIANTS.get(usize::from(reduce)) {
            write!(f, ", {}{reduce}", if form & SCALED == 0 { "" } else { "scaled " })?;
        }
        if kind.is_rooted() {
            write!(f, ", root {detail}")?;
        } else if !kind.is_collective() {
            write!(f, ", tag {detail}")?;
        } else if detail != 0 && (form & VECTOR == 0 || self.has_pairwise_counts()) {
            write!(f, ", for {}", ExpertTag(detail))?;
        }
        if form & ON_DEVICES != 0 {
            f.write_str(", in device memory")?;
        }
        if form & CAPTURED != 0 {
            f.write_str(", captured in a graph")?;
        }
        f.write_str(if form & GROUPED == 0 { ")" } else { ", grouped with the next call)" })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Blocks, Operand};

    fn op(kind: OpKind, counts: Option<&[usize]>) -> Op {
        let operand = |blocks| Operand { address: std::ptr::null_mut(), blocks };
        Op {
            kind,
            vector: counts.is_some(),
            dtype: DataType::Bf16,
            reduce: (kind == OpKind::Reduce).then_some(ReduceOp::Max),
            peer: Some(2),
            tag: 7,
            count: 5,
            input: operand(None),
            output: operand(counts.map(|counts| Blocks::packed(counts).unwrap())),
            ..Op::barrier()
        }
    }

    #[test]
    fn signatures_read_like_calls() {
        let text = |kind, counts| Signature::of(&op(kind, counts)).to_string();
        assert_eq!(text(OpKind::Reduce, None), "reduce(5 x bf16, max, root 2)");
        assert_eq!(text(OpKind::Recv, None), "send(5 x bf16, tag 7)");
        assert_eq!(text(OpKind::Gather, Some(&[1, 2, 5])), "gather_v(bf16, root 2)");
        assert_eq!(text(OpKind::Barrier, None), "barrier");
        assert_eq!(bytemuck::cast::<_, Signature>([0xff_u8; 16]).to_string(), "an unknown call");
    }

    #[test]
    fn counts_that_all_ranks_know_are_compared_one_by_one() {
        let of = |counts| Signature::of(&op(OpKind::AllGather, Some(counts)));
        assert_eq!(of(&[1, 2, 5]), of(&[1, 2, 5]));
        assert_ne!(of(&[1, 2, 5]), of(&[2, 1, 5]));
    }

    #[test]
    fn the_layout_stays_when_the_count_is_replaced() {
        let of = |size| {
            let layout = Layout::of_records(size);
            Signature::of(&Op { layout, ..op(OpKind::Gather, Some(&[1, 2, 5])) }).with_count(24)
        };
        let text = "gather_v(24 x bf16 between the two, in records of 12 bytes, root 2)";
        assert_eq!(of(12).to_string(), text);
        assert_ne!(of(12), of(8));
        assert_ne!(of(1 << 16), of(1 << 17));
    }

    #[test]
    fn history_depends_on_the_order_of_calls() {
        let [a, b] = [OpKind::Reduce, OpKind::Gather].map(|kind| Signature::of(&op(kind, None)));
        assert_ne!(a.extend(b.extend(0)), b.extend(a.extend(0)));
    }

    #[test]
    fn tables_are_in_the_order_of_the_discriminants() {
        assert!(OpKind::ALL.iter().enumerate().all(|(i, &kind)| kind as usize == i));
        assert!(DataType::VARIANTS.iter().enumerate().all(|(i, &dtype)| dtype as usize == i));
        assert!(ReduceOp::VARIANTS.iter().enumerate().all(|(i, &reduce)| reduce as usize == i));
    }
}
