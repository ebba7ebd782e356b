//! Blocking calls on plain host arrays, with no Python frame and no allocation.
//!
//! The methods of `Operations` are written in Python, and are the general path. Each method here
//! takes the place of one of them in `Communicator`, with its parameters and their defaults. It
//! makes the call itself if every argument is plain. Otherwise it passes them on, so the general
//! path alone allocates results and words the errors about them.

use std::sync::OnceLock;

use comm::{Receipt, ReduceOp, Stream};
use iccl_core::{Extent, OpKind};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyByteArray, PyBytes, PyDict, PyInt, PyMemoryView, PyString, PyTuple, PyType};

use crate::buffer::{Contents, Export};
use crate::call::{Arguments, OPERATORS, buffers_of, kind_named};
use crate::communicator::Communicator;
use crate::error::{raise_as, reject};
use crate::fastcall::{self, Frame};
use crate::view::{Order, View};
use crate::waiting::wait_interruptibly;
use crate::{numpy, torch};

const MAX_PARAMETERS: usize = 8;

/// A method of `Communicator`.
pub(crate) struct Method {
    kind: OpKind,
    general: Py<PyAny>,
    parameters: Vec<Parameter>,
    /// How many of the parameters can be passed by position.
    positional: usize,
}

struct Parameter {
    /// This is interned, as the keywords in a program's text are, so addresses are compared.
    name: Py<PyString>,
    role: Role,
    default: Option<Py<PyAny>>,
}

#[derive(Clone, Copy)]
enum Role {
    Input,
    Output,
    Operator,
    Peer,
    Tag,
    /// The call is plain only if this argument is its default.
    Other,
}

/// Returns a method for `cls` that stands in for `general`, the method of the operation `kind`.
///
/// `parameters` are the names of its parameters, of which the first `positional` are not
/// keyword-only.
#[pyfunction]
pub(crate) fn fast_method<'py>(
    cls: &Bound<'py, PyType>,
    kind: &str,
    general: Py<PyAny>,
    parameters: Vec<String>,
    positional: usize,
    defaults: &Bound<'py, PyDict>,
    doc: &str,
) -> PyResult<Bound<'py, PyAny>> {
    if parameters.len() > MAX_PARAMETERS {
        return Err(reject("parameters", format!("has more than {MAX_PARAMETERS} names")));
    }
    let parameter = |name: &String| {
        let role = match name.as_str() {
            "input" => Role::Input,
            "output" => Role::Output,
            "op" => Role::Operator,
            "root" | "peer" => Role::Peer,
            "tag" => Role::Tag,
            _ => Role::Other,
        };
        let default = defaults.get_item(name)?.map(Bound::unbind);
        Ok(Parameter { name: PyString::intern(cls.py(), name).unbind(), role, default })
    };
    let parameters = parameters.iter().map(parameter).collect::<PyResult<_>>()?;
    let kind = kind_named(kind)?;
    fastcall::define(cls, kind, doc, Method { kind, general, parameters, positional })
}

/// The arguments of a call, of which only the arrays have yet to be examined.
struct Plain<'a, 'py> {
    arguments: Arguments,
    input: Option<&'a Bound<'py, PyAny>>,
    output: Option<&'a Bound<'py, PyAny>>,
}

impl Method {
    pub(crate) fn call<'py>(&self, frame: &Frame<'_, 'py>) -> PyResult<Bound<'py, PyAny>> {
        // A handle whose calls need more than the fast path does has `None` here.
        let comm = frame.this.getattr(intern!(frame.this.py(), "_fast_comm"))?;
        let result = comm.cast::<Communicator>().ok().zip(self.bind(frame));
        let result = result.and_then(|(comm, plain)| plain.run(comm));
        result.unwrap_or_else(|| self.call_general(frame))
    }

    /// Matches the arguments with the parameters. Returns `None` if they are wrong or not plain.
    #[inline]
    fn bind<'a, 'py>(&'a self, frame: &Frame<'a, 'py>) -> Option<Plain<'a, 'py>> {
        if frame.positional.len() > self.positional {
            return None;
        }
        let mut given = [None; MAX_PARAMETERS];
        for (slot, value) in given.iter_mut().zip(frame.positional) {
            *slot = Some(value);
        }
        for (name, value) in frame.keywords() {
            let index = self.parameters.iter().position(|it| it.name.is(&*name))?;
            if given[index].replace(value).is_some() {
                return None;
            }
        }
        let mut plain = Plain { arguments: Arguments::new(self.kind), input: None, output: None };
        for (parameter, value) in self.parameters.iter().zip(given) {
            let default = parameter.default.as_ref().map(|it| it.bind(frame.this.py()));
            let value = value.or(default)?;
            match parameter.role {
                Role::Input => plain.input = Some(value),
                Role::Output => plain.output = Some(value).filter(|it| !it.is_none()),
                Role::Operator => plain.arguments.reduce = operator(value)?,
                Role::Peer if value.is_none() && self.kind == OpKind::Recv => {}
                Role::Peer => plain.arguments.peer = Some(integer(value)?),
                Role::Tag => plain.arguments.tag = integer(value)?,
                Role::Other if default.is_some_and(|it| it.is(value)) => {}
                Role::Other => return None,
            }
        }
        Some(plain)
    }

    #[inline(never)]
    fn call_general<'py>(&self, frame: &Frame<'_, 'py>) -> PyResult<Bound<'py, PyAny>> {
        let py = frame.this.py();
        let positional = Vec::from_iter([frame.this].into_iter().chain(frame.positional));
        let keywords = PyDict::new(py);
        for (name, value) in frame.keywords() {
            keywords.set_item(name, value)?;
        }
        self.general.bind(py).call(PyTuple::new(py, positional)?, Some(&keywords))
    }
}

impl<'py> Plain<'_, 'py> {
    /// Makes the call and returns its result. Returns `None`, with nothing sent, if an array is not
    /// plain or does not suit the call.
    #[inline]
    fn run(self, comm: &Bound<'py, Communicator>) -> Option<PyResult<Bound<'py, PyAny>>> {
        let (py, comm, Self { arguments, input, output }) = (comm.py(), comm.get(), self);
        let kind = arguments.kind;
        let (on_root, here) = (kind.extents(true), kind.extents(arguments.peer == Some(comm.rank)));
        let is_in_place = output.is_none() && on_root.0 == on_root.1;
        let output = if is_in_place { input } else { output };
        let borrow = |extent, array: Option<&Bound<'py, PyAny>>| match extent {
            Extent::Unused => Some(None),
            _ => Borrowed::new(array?).map(Some),
        };
        let source = borrow(here.0, input)?;
        let target = match &source {
            Some(it) if is_in_place && here.1 != Extent::Unused => Some(it.alias()),
            _ => borrow(here.1, output)?,
        };
        let views = [&source, &target].map(|array| array.as_ref().map(|it| &it.view));
        let arguments = suited(arguments, views)?;
        let run = || {
            // SAFETY: `source` and `target` keep their host memory alive, and `suited` has accepted
            // them.
            let receipt =
                unsafe { run_on_host(py, comm, &arguments, views) }?.map_err(|error| {
                    raise_as(&error, |name| (is_in_place && name == "output").then_some("input"))
                })?;
            Ok(match &target {
                Some(_) if kind == OpKind::Recv => {
                    let sender = receipt.senders().first().copied().or(arguments.peer);
                    sender.into_pyobject(py)?
                }
                Some(target) => target.object.clone(),
                None => py.None().into_bound(py),
            })
        };
        Some(run())
    }
}

/// Returns `arguments` for the elements of an input and an output, if these suit the call.
#[inline]
pub(crate) fn suited(mut arguments: Arguments, views: [Option<&View>; 2]) -> Option<Arguments> {
    if let [read, Some(written)] = views
        && (!written.is_writable || read.is_some_and(|it| it.element != written.element))
    {
        return None;
    }
    if arguments.kind.is_reduction() {
        arguments.reduce = views[0]?.element.reduction(arguments.kind, arguments.reduce)?;
    }
    if arguments.kind == OpKind::Send {
        arguments.add_hint(views[0]?);
    }
    Some(arguments)
}

/// Makes a blocking call, and leaves it to the caller to word the library's error.
///
/// # Safety
///
/// `views` are in host memory that stays valid until this returns, and [`suited`] has accepted them.
#[inline]
pub(crate) unsafe fn run_on_host(
    py: Python<'_>,
    comm: &Communicator,
    arguments: &Arguments,
    views: [Option<&View>; 2],
) -> PyResult<comm::Result<Receipt>> {
    let shared = comm.shared()?;
    shared.reap_detached(py);
    // SAFETY: the elements outlive the call, which blocks since they are in host memory. Only the
    // output is written, and `suited` checked that it is writable.
    let buffers = unsafe { buffers_of(views) };
    let submit = || arguments.submit(buffers, Stream::default(), &shared.comm);
    wait_interruptibly(py, &shared.comm, None, submit)
}

/// Row-major host memory of a type that the library knows.
struct Borrowed<'py> {
    view: View,
    /// NumPy refuses to resize an array to which there is another reference.
    object: Bound<'py, PyAny>,
    _export: Option<Export>,
}

impl<'py> Borrowed<'py> {
    #[inline]
    fn new(object: &Bound<'py, PyAny>) -> Option<Self> {
        match numpy::view(object)
            .or_else(|| torch::view(object).filter(|_| !torch::requires_grad(object)))
        {
            Some(view) => Some(Self { view, object: object.clone(), _export: None }),
            None => Self::exported(object),
        }
    }

    /// The same memory again, which `self` must outlive.
    #[inline]
    fn alias(&self) -> Self {
        Self { view: self.view, object: self.object.clone(), _export: None }
    }

    /// Other classes may have a better description of themselves than the buffer protocol gives.
    fn exported(object: &Bound<'py, PyAny>) -> Option<Self> {
        if !(object.is_exact_instance_of::<PyBytes>()
            || object.is_exact_instance_of::<PyByteArray>()
            || object.is_exact_instance_of::<PyMemoryView>())
        {
            return None;
        }
        match Export::new(object, None).ok()? {
            (export, Ok(Contents { view, order: Order::RowMajor, opaque: None })) => {
                Some(Self { view, object: object.clone(), _export: Some(export) })
            }
            _ => None,
        }
    }
}

/// Returns the module `name`, if the program has imported it.
pub(crate) fn imported<'py>(name: &Bound<'py, PyString>) -> Option<Bound<'py, PyAny>> {
    // SAFETY: this thread has the GIL, and the function returns a borrowed reference.
    let modules =
        unsafe { Bound::from_borrowed_ptr(name.py(), pyo3::ffi::PyImport_GetModuleDict()) };
    modules.cast::<PyDict>().ok()?.get_item(name).ok()?
}

#[inline]
pub(crate) fn integer<T: TryFrom<i64>>(value: &Bound<'_, PyAny>) -> Option<T> {
    value.cast_exact::<PyInt>().ok()?.extract::<i64>().ok()?.try_into().ok()
}

#[inline]
pub(crate) fn operator(name: &Bound<'_, PyAny>) -> Option<ReduceOp> {
    static NAMES: OnceLock<Vec<Py<PyString>>> = OnceLock::new();
    let intern = |&(text, _): &(&str, _)| PyString::intern(name.py(), text).unbind();
    let names = NAMES.get_or_init(|| OPERATORS.iter().map(intern).collect());
    names.iter().position(|it| it.is(name)).map(|index| OPERATORS[index].1)
}
