//! The format that a file's name gives, for reading and for `COPY`.

use datafusion::common::{DataFusionError, Result, plan_datafusion_err, plan_err};
use datafusion::datasource::listing::ListingOptions;
use datafusion::execution::SessionState;
use datafusion::sql::parser::Statement;
use datafusion::sql::sqlparser::ast::Value;

const COMPRESSIONS: [(&str, &str); 4] = [("gz", "gzip"), ("bz2", "bzip2"), ("xz", "xz"), ("zst", "zstd")];

struct Ending<'a> {
    /// As written, without its first dot.
    text: &'a str,
    format: String,
    options: Vec<(&'static str, &'static str)>,
}

impl<'a> Ending<'a> {
    fn of(file: &'a str) -> Self {
        let compression = COMPRESSIONS.into_iter().find(|(suffix, _)| file.rsplit('.').next() == Some(suffix));
        let stem = compression.map_or(file, |(suffix, _)| file[..file.len() - suffix.len()].trim_end_matches('.'));
        let extension = stem.rsplit_once('.').map_or("", |(_, extension)| extension);

        let mut options: Vec<_> = compression.map(|(_, codec)| ("format.compression", codec)).into_iter().collect();
        let format = match extension.to_lowercase().as_str() {
            "tsv" => {
                options.push(("format.delimiter", "\t"));
                "csv".to_owned()
            }
            "jsonl" | "ndjson" => "json".to_owned(),
            other => other.to_owned(),
        };
        Self { text: &file[stem.len() - extension.len()..], format, options }
    }
}

pub(super) fn options_for(file: &str, state: &SessionState) -> Result<ListingOptions> {
    let Ending { text, format, options } = Ending::of(file);
    let Some(factory) = state.get_file_format_factory(&format) else {
        return plan_err!(
            "the name '{file}' does not give a format: use CREATE EXTERNAL TABLE … STORED AS CSV, PARQUET, JSON or ARROW"
        );
    };
    let options = options.into_iter().map(|(key, value)| (key.to_owned(), value.to_owned())).collect();
    Ok(ListingOptions::new(factory.create(state, &options)?).with_file_extension(format!(".{text}")))
}

/// `FROM ratings.csv` asks for a table `csv` in a schema `ratings`.
pub(crate) fn advise_quotes(error: DataFusionError, state: &SessionState) -> DataFusionError {
    let DataFusionError::Plan(message) = error.find_root() else { return error };
    match message.strip_prefix("table '").and_then(|rest| rest.strip_suffix("' not found")) {
        Some(table) if options_for(table, state).is_ok() => {
            plan_datafusion_err!("{message}: a file's name goes in single quotes")
        }
        _ => error,
    }
}

/// Makes a `COPY` to a text file write what its name will be read as, unless the statement says otherwise.
pub(crate) fn complete_copy(statement: &mut Statement) {
    match statement {
        Statement::Explain(explain) => complete_copy(&mut explain.statement),
        // The files in a folder get names of their own.
        Statement::CopyTo(copy) if copy.partitioned_by.is_empty() && !copy.options.iter().any(asks_for_folder) => {
            let Ending { format, options, .. } = Ending::of(&copy.target);
            if matches!(&*format, "csv" | "json")
                && copy.stored_as.get_or_insert_with(|| format.clone()).eq_ignore_ascii_case(&format)
            {
                for (key, value) in options {
                    if !copy.options.iter().any(|(given, _)| key.ends_with(&given.to_lowercase())) {
                        copy.options.push((key.to_owned(), Value::SingleQuotedString(value.to_owned())));
                    }
                }
            }
        }
        _ => {}
    }
}

fn asks_for_folder((option, value): &(String, Value)) -> bool {
    option.eq_ignore_ascii_case("single_file_output") && value.to_string().to_lowercase().contains("false")
}
