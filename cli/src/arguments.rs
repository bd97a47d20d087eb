//! The command line.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::{ArgMatches, CommandFactory, FromArgMatches, Parser};
use tracing_subscriber::filter::LevelFilter;

use crate::cluster::Server;
use crate::output::Format;

const MOST_THREADS: usize = 4096;

/// Runs SQL with checkpointed loops and recommender models.
///
/// With no -c or -f it is a shell on a terminal, and otherwise reads statements from standard input.
#[derive(Parser)]
#[command(name = "cairnflow", version, args_conflicts_with_subcommands = true)]
pub(crate) struct Arguments {
    /// Run these statements. -c and -f can be repeated, and run in the order given
    #[arg(short = 'c', long, value_name = "SQL", allow_hyphen_values = true)]
    command: Vec<String>,

    /// Run the statements in this file
    #[arg(short = 'f', long, value_name = "FILE")]
    file: Vec<PathBuf>,

    /// Give $NAME in the statements a value
    #[arg(short = 'p', long = "param", value_name = "NAME=VALUE", value_parser = parameter)]
    pub(crate) parameters: Vec<(String, String)>,

    /// Where models, checkpoints and lineage live: a path, s3://, webhdfs:// or swebhdfs://
    #[arg(long, value_name = "URL", env = "CAIRNFLOW_STORE", hide_env_values = true, default_value = ".cairnflow")]
    pub(crate) store: String,

    /// Spill to disk past this much memory, such as 512M or 4G [default: 70% of what there is]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    pub(crate) memory_limit: Option<usize>,

    /// Compute on this many threads [default: every core]
    #[arg(long, value_name = "N", value_parser = threads)]
    pub(crate) threads: Option<NonZeroUsize>,

    /// Send the work to the cluster with this scheduler. Its executors must be able to see the store
    #[arg(long, value_name = "df://HOST:PORT")]
    pub(crate) cluster: Option<String>,

    /// How results are printed
    #[arg(long, value_enum, default_value_t = Format::Table)]
    pub(crate) format: Format,

    /// Also send lineage as OpenLineage events to this file or HTTP endpoint
    #[arg(long, value_name = "FILE|URL", env = "OPENLINEAGE_URL", hide_env_values = true)]
    pub(crate) openlineage: Option<String>,

    /// Print no progress and no notices
    #[arg(short, long)]
    pub(crate) quiet: bool,

    /// Print the log from this level up: error, warn, info or debug
    #[arg(long, value_name = "LEVEL", env = "CAIRNFLOW_LOG", global = true)]
    pub(crate) log: Option<LevelFilter>,

    #[command(subcommand)]
    pub(crate) server: Option<Server>,

    #[arg(skip)]
    pub(crate) scripts: Vec<Script>,
}

pub(crate) enum Script {
    Text(String),
    File(PathBuf),
}

impl Arguments {
    /// Reads the process's arguments, or ends it with a message.
    pub(crate) fn read() -> Self {
        let matches = Self::command().get_matches();
        let mut arguments = Self::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
        let texts = places(&matches, "command").zip(arguments.command.drain(..).map(Script::Text));
        let mut scripts: Vec<_> =
            texts.chain(places(&matches, "file").zip(arguments.file.drain(..).map(Script::File))).collect();
        scripts.sort_by_key(|(place, _)| *place);
        arguments.scripts = scripts.into_iter().map(|(_, script)| script).collect();
        arguments
    }
}

fn places<'a>(matches: &'a ArgMatches, option: &str) -> impl Iterator<Item = usize> + use<'a> {
    matches.indices_of(option).into_iter().flatten()
}

fn parameter(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(name, value)| (name.to_owned(), value.to_owned())).ok_or("write it as NAME=VALUE")
}

pub(crate) fn threads(text: &str) -> Result<NonZeroUsize, String> {
    text.parse()
        .ok()
        .filter(|count: &NonZeroUsize| count.get() <= MOST_THREADS)
        .ok_or(format!("give a number from 1 to {MOST_THREADS}"))
}

pub(crate) fn size(text: &str) -> Result<usize, &'static str> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let unit = unit.to_uppercase();
    let power =
        ["", "K", "M", "G", "T"].iter().position(|prefix| *prefix == unit.trim_end_matches("IB").trim_end_matches('B'));
    let bytes =
        power.zip(number.trim().parse::<f64>().ok()).map(|(power, number)| number * 1024_f64.powi(power as i32));
    bytes
        .filter(|bytes| *bytes >= 1_048_576.0)
        .map(|bytes| bytes as usize)
        .ok_or("give a size of at least 1M, such as 512M or 4G")
}
