//! The extension's half of the PyTorch backend's fast path, which is `torch/_fast_path.py`.
//!
//! Both methods decline a call unless every argument is plain and valid, so the general path alone
//! copies tensors and words the errors about them.

use std::ptr;

use comm::ErrorKind;
use iccl_core::{Extent, OpKind};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::types::PyList;

use crate::call::{Arguments, Call, kind_named};
use crate::communicator::Communicator;
use crate::error::{OrRaise, reject};
use crate::fast_path::{integer, operator, run_on_host, suited};
use crate::torch;
use crate::view::View;

/// A larger list is left to torch's copies, which use all of its threads.
const MAX_PACKED_BYTES: usize = 1 << 20;

/// A kind of operation on torch's tensors, and torch's names for its input and its output.
#[pyclass(frozen, module = "infiniccl._native")]
pub(crate) struct TensorOp {
    kind: OpKind,
    names: [PyBackedStr; 2],
}

#[pymethods]
impl TensorOp {
    #[new]
    fn new(kind: &str, input_name: PyBackedStr, output_name: PyBackedStr) -> PyResult<Self> {
        Ok(Self { kind: kind_named(kind)?, names: [input_name, output_name] })
    }

    /// Makes a blocking collective on host memory. Returns false if it declines, with nothing sent.
    /// A side that has a block for each rank may be a list of these.
    fn run(
        &self,
        comm: &Communicator,
        input: &Bound<'_, PyAny>,
        output: &Bound<'_, PyAny>,
        op: Option<&Bound<'_, PyAny>>,
        root: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<bool> {
        let Some((arguments, [source, target])) = self.bind(comm, input, output, op, root) else {
            return Ok(false);
        };
        let views = [&source, &target].map(|side| side.as_ref().map(|it| &it.view));
        let Some(arguments) = suited(arguments, views) else { return Ok(false) };
        source.iter().for_each(Operand::pack);
        // SAFETY: the views are in host memory that the arguments or the operands keep alive, and
        // `suited` has accepted them.
        match unsafe { run_on_host(input.py(), comm, &arguments, views) }? {
            Err(error) if error.kind() == ErrorKind::InvalidArgument => return Ok(false),
            outcome => outcome.or_raise()?,
        };
        if target.is_some_and(|it| it.unpack().is_none()) {
            let problem = "had a tensor's type, length or layout changed while the call ran";
            return Err(reject(&self.names[1], problem));
        }
        Ok(true)
    }

    /// Returns the call for the caller to run or start, or `None` if it declines.
    fn call(
        &self,
        input: &Bound<'_, PyAny>,
        output: &Bound<'_, PyAny>,
        op: Option<&Bound<'_, PyAny>>,
        peer: Option<&Bound<'_, PyAny>>,
        tag: Option<&Bound<'_, PyAny>>,
    ) -> Option<Call> {
        let py = input.py();
        let lend = |side: usize, tensor: &Bound<'_, PyAny>| {
            if tensor.is_none() {
                return Some(None);
            }
            Py::new(py, torch::array(tensor, self.names[side].clone_ref(py))?).ok().map(Some)
        };
        let source = lend(0, input)?;
        let target = match &source {
            Some(array) if output.is(input) => Some(array.clone_ref(py)),
            _ => lend(1, output)?,
        };
        Call::new(self.kind.name(), source, target, op, peer, tag, None, None, None, None, None)
            .ok()
    }
}

impl TensorOp {
    #[inline]
    fn bind<'py>(
        &self,
        comm: &Communicator,
        input: &Bound<'py, PyAny>,
        output: &Bound<'py, PyAny>,
        op: Option<&Bound<'py, PyAny>>,
        root: Option<&Bound<'py, PyAny>>,
    ) -> Option<(Arguments, [Option<Operand<'py>>; 2])> {
        let mut arguments = Arguments::new(self.kind);
        if self.kind.is_reduction() {
            arguments.reduce = operator(op?)?;
        }
        if self.kind.is_rooted() {
            arguments.peer = Some(integer(root?)?);
        }
        let extents = self.kind.extents(arguments.peer == Some(comm.rank));
        let borrow = |extent, object: &Bound<'py, PyAny>| match (extent, object.cast_exact()) {
            (Extent::Unused, _) => Some(None),
            (Extent::PerRank, Ok(list)) => Operand::packed(list, comm.size).map(Some),
            _ => torch::view(object).map(Operand::whole).map(Some),
        };
        let source = borrow(extents.0, input)?;
        let target = match &source {
            Some(it) if output.is(input) && extents == (Extent::One, Extent::One) => {
                Some(Operand::whole(it.view))
            }
            _ => borrow(extents.1, output)?,
        };
        Some((arguments, [source, target]))
    }
}

/// The input or the output of a blocking call: a tensor, or the packed copy of a list of them.
struct Operand<'py> {
    view: View,
    /// The tensors of a list, which have one type and one length, and the address of each.
    blocks: Vec<(Bound<'py, PyAny>, usize)>,
    /// The memory of `view` for a list, aligned for every type.
    _packed: Vec<u64>,
}

impl<'py> Operand<'py> {
    #[inline]
    fn whole(view: View) -> Self {
        Self { view, blocks: Vec::new(), _packed: Vec::new() }
    }

    fn packed(list: &Bound<'py, PyList>, ranks: usize) -> Option<Self> {
        let (mut first, mut blocks) = (None, Vec::with_capacity(ranks));
        for tensor in list {
            let view = torch::view(&tensor).filter(|it| it.address != 0)?;
            let first: &View = first.get_or_insert(view);
            if (view.element, view.len) != (first.element, first.len) {
                return None;
            }
            blocks.push((tensor, view.address));
        }
        let first = first.filter(|_| blocks.len() == ranks)?;
        let len = first.len.checked_mul(ranks)?;
        let bytes = len.checked_mul(first.element.size()).filter(|&it| it <= MAX_PACKED_BYTES)?;
        let mut packed = vec![0_u64; bytes.div_ceil(size_of::<u64>())];
        let view = View { address: packed.as_mut_ptr().expose_provenance(), len, ..first };
        Some(Self { view, blocks, _packed: packed })
    }

    #[inline]
    fn pack(&self) {
        for (index, &(_, address)) in self.blocks.iter().enumerate() {
            // SAFETY: `packed` has just found a block at `address`, in a tensor that `self` keeps
            // alive, and has allocated room for each block.
            unsafe { self.copy_block(address, self.packed_block(index)) };
        }
    }

    /// Returns `None` if a tensor no longer has the type and the length of a block. Each is viewed
    /// again, since another thread may have replaced its memory during the call.
    #[inline]
    fn unpack(&self) -> Option<()> {
        for (index, (tensor, _)) in self.blocks.iter().enumerate() {
            let block = (self.view.element, self.view.len / self.blocks.len());
            let view = torch::view(tensor)
                .filter(|it| it.address != 0 && (it.element, it.len) == block)?;
            // SAFETY: `packed` has allocated room for each block. The tensor, which `self` keeps
            // alive, has just been found to hold one in host memory. Tensors are writable.
            unsafe { self.copy_block(self.packed_block(index), view.address) };
        }
        Some(())
    }

    fn block_bytes(&self) -> usize {
        self.view.len / self.blocks.len() * self.view.element.size()
    }

    /// Returns the address of the packed copy of the block at `index`.
    fn packed_block(&self, index: usize) -> usize {
        self.view.address + index * self.block_bytes()
    }

    /// # Safety
    ///
    /// `from` and `to` are the addresses of two separate blocks in host memory, and `to` is writable.
    unsafe fn copy_block(&self, from: usize, to: usize) {
        let (from, to) = (ptr::with_exposed_provenance(from), ptr::with_exposed_provenance_mut(to));
        // SAFETY: the caller passes two separate blocks, of which the second is writable.
        unsafe { ptr::copy_nonoverlapping::<u8>(from, to, self.block_bytes()) };
    }
}
