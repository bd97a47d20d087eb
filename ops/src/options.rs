//! Named values from SQL: a statement's `OPTIONS`, or a call's arguments.

use std::fmt;
use std::num::NonZeroU64;

use datafusion::common::{Result, plan_datafusion_err, plan_err};

/// A value as it was written.
#[derive(Clone, Debug, PartialEq)]
pub enum OptionValue {
    /// A string.
    Text(String),
    /// A number, with all its digits.
    Number(String),
    /// `true` or `false`.
    Boolean(bool),
    /// `HPARAM_CANDIDATES([…])`.
    Candidates(Vec<OptionValue>),
}

/// Values to be taken by name. Whatever is left at the end was not understood.
#[derive(Clone, Debug, Default)]
pub struct Options {
    given: Vec<(String, OptionValue)>,
    known: Vec<&'static str>,
}

/// A type that an option can have.
pub trait FromOption: Sized {
    /// What to tell the user that the option takes.
    const EXPECTED: &'static str;

    /// The value, if `text` spells one.
    fn parse(text: &str) -> Option<Self>;
}

impl Options {
    /// Adds a value. Names ignore letter case.
    pub fn insert(&mut self, name: &str, value: OptionValue) -> Result<()> {
        let name = name.to_lowercase();
        if self.given.iter().any(|(given, _)| *given == name) {
            return plan_err!("{name} is given twice");
        }
        self.given.push((name, value));
        Ok(())
    }

    /// Takes out a single value.
    pub fn take<T: FromOption>(&mut self, name: &'static str) -> Result<Option<T>> {
        self.remove(name).map(|value| convert(name, &value)).transpose()
    }

    /// Takes out a single value, or else a list of candidates.
    pub fn take_candidates<T: FromOption>(&mut self, name: &'static str) -> Result<(Option<T>, Vec<T>)> {
        match self.remove(name) {
            Some(OptionValue::Candidates(values)) if values.is_empty() => plan_err!("{name} has no candidates"),
            Some(OptionValue::Candidates(values)) => {
                Ok((None, values.iter().map(|value| convert(name, value)).collect::<Result<_>>()?))
            }
            single => Ok((single.map(|value| convert(name, &value)).transpose()?, Vec::new())),
        }
    }

    /// Fails if a value was not taken, suggesting the nearest name that was asked for.
    /// `synonyms` pairs what other tools call an option, in lower case, with our name for it.
    pub fn finish(self, kind: &str, synonyms: &[(&str, &str)]) -> Result<()> {
        let Some((unknown, _)) = self.given.first() else { return Ok(()) };
        let synonym = synonyms.iter().find(|(theirs, _)| theirs == unknown).map(|(_, ours)| *ours);
        match synonym.or_else(|| nearest(unknown, self.known.iter().copied())) {
            Some(name) => plan_err!("unknown {kind} '{unknown}': did you mean '{name}'?"),
            None if self.known.is_empty() => plan_err!("unknown {kind} '{unknown}': there are none here"),
            None => plan_err!("unknown {kind} '{unknown}': the choices are {}", self.known.join(", ")),
        }
    }

    fn remove(&mut self, name: &'static str) -> Option<OptionValue> {
        self.known.push(name);
        self.given.iter().position(|(given, _)| given == name).map(|place| self.given.remove(place).1)
    }
}

/// The name that `typed` is most like, if it is much like any.
pub fn nearest<'a>(typed: &str, names: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let typed: String = typed.to_lowercase().chars().take(100).collect();
    let likeness = names.into_iter().map(|name| (strsim::jaro_winkler(&typed, &name.to_lowercase()), name));
    likeness.filter(|(likeness, _)| *likeness > 0.7).max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, name)| name)
}

/// Quoted numbers pass, as they do in DataFusion's own `OPTIONS`.
fn convert<T: FromOption>(name: &str, value: &OptionValue) -> Result<T> {
    let parsed = match value {
        OptionValue::Text(text) | OptionValue::Number(text) => T::parse(text),
        OptionValue::Boolean(truth) => T::parse(&truth.to_string()),
        OptionValue::Candidates(_) => None,
    };
    parsed.ok_or_else(|| plan_datafusion_err!("{name} takes {}, not {value}", T::EXPECTED))
}

impl fmt::Display for OptionValue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Text(text) => write!(f, "'{text}'"),
            Self::Number(digits) => f.write_str(digits),
            Self::Boolean(truth) => truth.fmt(f),
            Self::Candidates(_) => f.write_str("HPARAM_CANDIDATES"),
        }
    }
}

macro_rules! parsed_options {
    ($($type:ty: $expected:literal),*) => {$(
        impl FromOption for $type {
            const EXPECTED: &'static str = $expected;

            fn parse(text: &str) -> Option<Self> {
                text.parse().ok()
            }
        }
    )*};
}

parsed_options!(
    String: "a string",
    f64: "a number",
    i64: "a whole number",
    u64: "a whole number from 1",
    usize: "a whole number from 1",
    NonZeroU64: "a whole number from 1"
);

impl FromOption for bool {
    const EXPECTED: &'static str = "true or false";

    fn parse(text: &str) -> Option<Self> {
        text.to_lowercase().parse().ok()
    }
}
