//! The cargo features that a node's type and `cmake_flags` ask for.

use std::collections::{BTreeMap, BTreeSet};

use iccl_core::{Fault, Result};

use crate::cluster::{Node, feature_of};

/// What `-DWITH_X=ON` turns on, where X is not a type of node.
const BACKENDS: [(&str, &str); 3] = [("OMPI", "mpi"), ("MPICH", "mpi"), ("NCCL", "nccl")];

/// What a node's library is built with.
#[derive(Debug, Default, PartialEq)]
pub(super) struct Features {
    pub(super) names: BTreeSet<&'static str>,
    /// Debian's name for the compiler of the MPI that was asked for.
    pub(super) mpicc: Option<&'static str>,
}

pub(super) fn choose(node: &Node, flags: &[String], notes: &mut Vec<String>) -> Result<Features> {
    let refuse = |problem: String| Fault::Unsupported(format!("node {}: {problem}", node.ip));
    let mut features = Features::default();
    features.names.extend(feature_of(&node.kind).flatten());
    for option in switched_on(flags) {
        let flag = format!("`-DWITH_{option}=ON`");
        let backend = BACKENDS.iter().find(|(name, _)| *name == option);
        match backend.map(|&(_, feature)| Some(feature)).or(feature_of(option)) {
            Some(feature) => features.names.extend(feature),
            None if option == "MCCL" && ["metax", "moore"].contains(&&*node.kind) => {}
            None if option == "MCCL" => {
                return Err(refuse(format!("{flag} needs the type metax or moore")).into());
            }
            None => notes.push(format!("{flag} is no option of the library; only CMake gets it")),
        }
        let mpicc = match option {
            "OMPI" => "mpicc.openmpi",
            "MPICH" => "mpicc.mpich",
            _ => continue,
        };
        if features.mpicc.replace(mpicc).is_some() {
            return Err(
                refuse("a build has one MPI: turn on WITH_OMPI or WITH_MPICH".into()).into()
            );
        }
    }
    if node.kind == "nvidia" && !features.names.contains("nccl") {
        notes.push("NVIDIA's GPUs will be staged through the host; add -DWITH_NCCL=ON to `cmake_flags` to use NCCL".into());
    }
    Ok(features)
}

/// Each X whose last `-DWITH_X=VALUE` is true to CMake.
fn switched_on(flags: &[String]) -> impl Iterator<Item = &str> {
    let mut options = BTreeMap::new();
    let mut words = flags.iter().map(String::as_str);
    while let Some(word) = words.next() {
        let definition = if word == "-D" { words.next() } else { word.strip_prefix("-D") };
        if let Some((name, value)) =
            definition.and_then(|d| d.strip_prefix("WITH_")?.split_once('='))
        {
            let on = ["ON", "YES", "TRUE", "Y"].iter().any(|word| word.eq_ignore_ascii_case(value))
                || value.parse().is_ok_and(|number: i64| number != 0);
            options.insert(name.split_once(':').map_or(name, |(name, _type)| name), on);
        }
    }
    options.into_iter().filter_map(|(name, on)| on.then_some(name))
}
