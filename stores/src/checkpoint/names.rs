//! The names of a run's entries. An entry with any other name is not ours, and is never touched.

use std::fmt;

/// Ordered so that deleting in order removes manifests before their data, and claims last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Name {
    Manifest { iteration: u64, epoch: u64 },
    Data { epoch: u64, sequence: u64 },
    Heartbeat { epoch: u64, sequence: u64 },
    Claim { epoch: u64 },
}

impl Name {
    pub(super) fn parse(text: &str) -> Option<Self> {
        let mut words = text.split(['-', '.']);
        let kind = words.next()?;
        let mut number = || words.next()?.parse().ok().filter(|&number| number < u64::MAX);
        let name = match kind {
            "checkpoint" => Self::Manifest { iteration: number()?, epoch: number()? },
            "data" => Self::Data { epoch: number()?, sequence: number()? },
            "heartbeat" => Self::Heartbeat { epoch: number()?, sequence: number()? },
            "claim" => Self::Claim { epoch: number()? },
            _ => return None,
        };
        (name.to_string() == text).then_some(name)
    }

    pub(super) fn epoch(self) -> u64 {
        let (Self::Manifest { epoch, .. }
        | Self::Data { epoch, .. }
        | Self::Heartbeat { epoch, .. }
        | Self::Claim { epoch }) = self;
        epoch
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Manifest { iteration, epoch } => write!(f, "checkpoint-{iteration}-{epoch}.json"),
            Self::Data { epoch, sequence } => write!(f, "data-{epoch}-{sequence}.arrows"),
            Self::Heartbeat { epoch, sequence } => write!(f, "heartbeat-{epoch}-{sequence}"),
            Self::Claim { epoch } => write!(f, "claim-{epoch}.json"),
        }
    }
}
