//! A message's envelope, with Python's names of types.

use iccl_core::Layout;
use pyo3::prelude::*;

use crate::array::Array;
use crate::element::Element;

/// What is known of a message besides its elements.
#[pyclass(frozen, eq, module = "infiniccl")]
#[derive(Clone, PartialEq)]
pub(crate) struct Envelope {
    /// The rank that sent it.
    #[pyo3(get)]
    sender: usize,
    /// The tag that it was sent with.
    #[pyo3(get)]
    tag: u32,
    /// The number of its elements, or of its bytes if `dtype` is None.
    #[pyo3(get)]
    count: usize,
    /// The type of its elements, such as "float32". It is None if only the sender knows that.
    #[pyo3(get)]
    dtype: Option<String>,
    /// Its size in bytes.
    #[pyo3(get)]
    nbytes: usize,
}

#[pymethods]
impl Envelope {
    /// The envelope of a message that fills `output`, as if from rank 0 with tag 0.
    #[staticmethod]
    fn _of(output: &Array) -> Self {
        let nbytes = output.len * output.element.size();
        Self { sender: 0, tag: 0, count: output.len, dtype: Some(output.type_name()), nbytes }
    }

    /// This envelope, with another sender and tag.
    fn _from(&self, sender: usize, tag: u32) -> Self {
        Self { sender, tag, ..self.clone() }
    }

    /// This envelope, counted in the type of `full`, which is that of the output that took it.
    fn _in_units_of(&self, full: &Self) -> Self {
        let size = full.nbytes.checked_div(full.count).unwrap_or(0);
        let count = self.nbytes.checked_div(size).unwrap_or(0);
        Self { count, dtype: full.dtype.clone(), ..*self }
    }

    fn __repr__(&self) -> String {
        let Self { sender, tag, count, dtype, .. } = self;
        let dtype = dtype.as_deref().unwrap_or("bytes of an unknown type");
        format!("<infiniccl.Envelope: {count} x {dtype} from rank {sender} with tag {tag}>")
    }
}

impl Envelope {
    pub(crate) fn all_of(receipt: &comm::Receipt) -> Vec<Self> {
        receipt.envelopes().iter().copied().map(Self::from).collect()
    }
}

impl From<comm::Envelope> for Envelope {
    fn from(envelope: comm::Envelope) -> Self {
        let (element, nbytes) = (Element::of_message(&envelope), envelope.bytes());
        let (count, dtype) = match envelope.layout {
            Layout::OBJECT => (1, Some("object".into())),
            _ => (nbytes / element.map_or(1, Element::size), element.map(|it| it.to_string())),
        };
        Self { sender: envelope.sender, tag: envelope.tag, count, dtype, nbytes }
    }
}
