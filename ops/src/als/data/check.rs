//! Refusing rows that lack an id or a finite rating.

use cairnflow_runtime::{Shelved, Table};
use datafusion::arrow::array::{Array, AsArray, BooleanArray, RecordBatch};
use datafusion::arrow::compute::filter_record_batch;
use datafusion::arrow::datatypes::{Float32Type, Schema};
use datafusion::common::{Result, exec_err};
use rayon::prelude::*;

use super::Workspace;

/// How many rows of each column are NULL, and then how many ratings are NaN or infinite.
pub(in crate::als) type Faults = [usize; 4];

/// The table without its wholly empty rows, or an error that counts what is wrong with the others.
pub(super) fn complete_rows(table: Table, workspace: &Workspace) -> Result<Table> {
    let (table, faults) = find_faults(table, workspace)?;
    refuse_faults(&faults, table.schema()).map(|()| table)
}

/// The table without its wholly empty rows, and what is wrong in each of its batches.
pub(in crate::als) fn find_faults(table: Table, workspace: &Workspace) -> Result<(Table, Vec<Faults>)> {
    let schema = table.schema().clone();
    let checked: Vec<_> =
        table.into_batches().into_par_iter().map(|batch| check(batch, workspace)).collect::<Result<_>>()?;
    let (batches, faults): (Vec<_>, _) = checked.into_iter().unzip();
    Ok((Table::from_batches(schema, batches), faults))
}

pub(in crate::als) fn refuse_faults(faults: &[Faults], schema: &Schema) -> Result<()> {
    let mut problems = Vec::new();
    for kind in 0..4 {
        let count: usize = faults.iter().map(|faults| faults[kind]).sum();
        if count > 0 {
            let name = schema.field(kind.min(2)).name();
            let (what, fix) = match kind {
                0 | 1 => ("a NULL id", format!(r#""{name}" IS NOT NULL"#)),
                2 => {
                    ("a rating that is NULL or is not a number", format!(r#"TRY_CAST("{name}" AS DOUBLE) IS NOT NULL"#))
                }
                _ => ("a rating that is NaN or infinite", format!(r#"abs("{name}") < 1e38"#)),
            };
            let (rows, them) = if count == 1 { ("row", "it") } else { ("rows", "them") };
            problems.push(format!("column '{name}' has {what} in {count} {rows}: leave {them} out with WHERE {fix}"));
        }
    }
    if !problems.is_empty() {
        return exec_err!("{}", problems.join("; "));
    }
    Ok(())
}

fn check(mut shelved: Shelved, workspace: &Workspace) -> Result<(Shelved, Faults)> {
    workspace.check_cancelled()?;
    let mut batch = shelved.load()?;
    if batch.columns().iter().all(|column| column.null_count() > 0) {
        batch = without_empty_rows(&batch)?;
        shelved = workspace.shelf.keep(batch.clone())?;
    }

    let mut faults = Faults::default();
    faults.iter_mut().zip(batch.columns()).for_each(|(nulls, column)| *nulls = column.null_count());
    if let Some(ratings) = batch.columns().get(2).map(|ratings| ratings.as_primitive::<Float32Type>())
        && !ratings.values().iter().fold(true, |all, rating| all & rating.is_finite())
    {
        faults[3] = ratings.iter().flatten().filter(|rating| !rating.is_finite()).count();
    }
    Ok((shelved, faults))
}

fn without_empty_rows(batch: &RecordBatch) -> Result<RecordBatch> {
    let has_value = |row| batch.columns().iter().any(|column| column.is_valid(row));
    Ok(filter_record_batch(batch, &BooleanArray::from((0..batch.num_rows()).map(has_value).collect::<Vec<_>>()))?)
}
