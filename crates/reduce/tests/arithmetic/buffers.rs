//! Runs kernels on guarded buffers, and checks that they write nothing but their output.

use iccl_core::{DataType, ReduceOp};
use iccl_reduce::{Form, Kernels, partial_size};

use crate::reference;

const GUARD: [u8; 64] = [0xa5; 64];

/// The bits of each value in a buffer.
pub(crate) type Values = Vec<u128>;

/// One reduction, and where its buffers lie.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Case {
    pub(crate) kernels: Kernels,
    pub(crate) dtype: DataType,
    pub(crate) op: ReduceOp,
    /// The first buffer starts this many bytes off its allocation, the next twice as many, etc.
    pub(crate) skew: usize,
    /// Which input, modulo their number, is the output if the sizes allow it.
    pub(crate) in_place: Option<usize>,
}

impl Case {
    pub(crate) fn new(kernels: Kernels, dtype: DataType, op: ReduceOp) -> Self {
        Self { kernels, dtype, op, skew: 1, in_place: None }
    }

    /// Every type of number with every operator that suits it.
    pub(crate) fn all(kernels: Kernels) -> impl Iterator<Item = Self> {
        let with_each_op = move |&dtype| {
            let ops = ReduceOp::VARIANTS.iter().filter(move |op| op.suits(dtype));
            ops.map(move |&op| Self::new(kernels, dtype, op))
        };
        DataType::ALL.iter().flat_map(with_each_op)
    }

    pub(crate) fn run(&self, from: Form, to: Form, inputs: &[Values], ranks: usize) -> Values {
        let kernel = self.kernels.get(self.dtype, self.op, from, to);
        // SAFETY: `with_buffers` passes buffers of the two forms that hold `count` values.
        self.with_buffers(from, to, inputs, |output, inputs, count| unsafe {
            kernel.run(output, inputs, count, ranks)
        })
    }

    /// Lays out `inputs`, calls `run` with the output, the inputs and the count, and reads back.
    pub(crate) fn with_buffers(
        &self,
        from: Form,
        to: Form,
        inputs: &[Values],
        run: impl FnOnce(*mut u8, &[*const u8], usize),
    ) -> Values {
        let (count, in_size, out_size) = (inputs[0].len(), self.size(from), self.size(to));
        let start = |buffer: usize| GUARD.len() + (buffer + 1) * self.skew % 64;
        let guarded = |buffer, values: &Values, size| {
            assert_eq!(values.len(), count);
            let mut bytes = vec![GUARD[0]; start(buffer)];
            for value in values {
                bytes.extend(&value.to_le_bytes()[..size]);
            }
            bytes.extend(GUARD);
            bytes
        };
        let mut buffers: Vec<_> =
            inputs.iter().enumerate().map(|(i, v)| guarded(i, v, in_size)).collect();
        buffers.push(guarded(inputs.len(), &vec![u128::MAX / 3; count], out_size));
        let output = match self.in_place {
            Some(input) if in_size == out_size => input % inputs.len(),
            _ => inputs.len(),
        };
        let mut expected = buffers.clone();

        let pointers =
            buffers.iter_mut().enumerate().map(|(i, b)| b[start(i)..].as_mut_ptr().cast_const());
        let pointers: Vec<_> = pointers.collect();
        run(pointers[output].cast_mut(), &pointers[..inputs.len()], count);

        let written = start(output)..start(output) + count * out_size;
        let result = &buffers[output][written.clone()];
        expected[output][written].copy_from_slice(result);
        assert!(buffers == expected, "{self:?} wrote outside its output of {count}");
        let decode =
            |bytes: &[u8]| bytes.iter().rfold(0, |bits, &byte| bits << 8 | u128::from(byte));
        result.chunks(out_size).map(decode).collect()
    }

    /// Reduces elements to elements, and compares the result with the reference.
    pub(crate) fn check(&self, inputs: &[Values]) {
        let result = self.run(Form::Element, Form::Element, inputs, inputs.len());
        self.compare(&result, &[inputs], inputs.len());
    }

    /// Compares `result` with the reference's for the elements of `nodes`.
    pub(crate) fn compare(&self, result: &Values, nodes: &[&[Values]], ranks: usize) {
        for (at, &actual) in result.iter().enumerate() {
            let column = |node: &&[Values]| node.iter().map(|input| input[at] as u64).collect();
            let operands: Vec<_> = nodes.iter().map(column).collect();
            let expected = reference::reduce(self.dtype, self.op, &operands, ranks);
            assert!(
                actual == expected,
                "{self:?} at {at} of {}: {operands:x?} over {ranks} is {expected:x}, not {actual:x}",
                result.len()
            );
        }
    }

    fn size(&self, form: Form) -> usize {
        match form {
            Form::Element => self.dtype.size(),
            Form::Partial => partial_size(self.dtype, self.op),
        }
    }
}
