//! Finding the user, item and rating columns of an input.

use datafusion::arrow::datatypes::{DataType, Field};
use datafusion::common::{Column, DFSchema, Result, plan_datafusion_err, plan_err};
use datafusion::functions::string::expr_fn::btrim;
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, cast, try_cast};

use crate::nearest;

/// The names to look for.
#[derive(Clone, Copy, Debug)]
pub(in crate::als) struct ColumnNames<'a> {
    pub(in crate::als) user: &'a str,
    pub(in crate::als) item: &'a str,
    /// With `None`, each row counts as 1.
    pub(in crate::als) rating: Option<&'a str>,
}

impl ColumnNames<'_> {
    /// Projects an input to its user, its item and any rating, in that order, under the input's own names.
    pub(in crate::als) fn select(&self, input: LogicalPlan) -> Result<LogicalPlan> {
        let schema = input.schema();
        let mut places =
            vec![require_column(schema, self.user, "user_col")?, require_column(schema, self.item, "item_col")?];
        places.extend(self.rating.map(|rating| require_column(schema, rating, "rating_col")).transpose()?);
        if (1..places.len()).any(|place| places[..place].contains(&places[place])) {
            return plan_err!("user_col, item_col and rating_col must be different columns");
        }

        let mut columns = Vec::new();
        for (role, &place) in places.iter().enumerate() {
            let column = if role < 2 { id_column(schema, place)? } else { rating_column(schema, place)? };
            columns.push(column.alias(schema.field(place).name()));
        }
        LogicalPlanBuilder::from(input).project(columns)?.build()
    }
}

/// The column with this name, or else the one that has it apart from letter case and outer spaces.
pub(in crate::als) fn find_column(schema: &DFSchema, name: &str) -> Result<Option<usize>> {
    let loose = |name: &str| name.trim().trim_matches('"').to_lowercase();
    let matching = |is_match: &dyn Fn(&str) -> bool| -> Vec<usize> {
        (0..schema.fields().len()).filter(|&place| is_match(schema.field(place).name())).collect()
    };
    let exact = matching(&|given| given == name);
    match if exact.is_empty() { matching(&|given| loose(given) == loose(name)) } else { exact }[..] {
        [] => Ok(None),
        [place] => Ok(Some(place)),
        _ => plan_err!("the input has more than one column '{name}': select one of them"),
    }
}

/// As [`find_column`], with an error that says how to mend it. `option` is what names the column.
pub(in crate::als) fn require_column(schema: &DFSchema, name: &str, option: &str) -> Result<usize> {
    find_column(schema, name)?.ok_or_else(|| {
        let names: Vec<&str> = schema.fields().iter().map(|field| field.name().as_str()).collect();
        let separator = [(';', "';'"), ('\t', "E'\\t'"), ('|', "'|'")]
            .into_iter()
            .find(|(mark, _)| names.len() == 1 && names[0].contains(*mark));
        let advice = match (separator, nearest(name, names.iter().copied())) {
            (Some((_, literal)), _) => format!(
                "its fields are not separated by commas, so read it with \
                 CREATE EXTERNAL TABLE t STORED AS CSV LOCATION '…' OPTIONS ('format.delimiter' {literal})"
            ),
            (None, Some(near)) if option.ends_with("_col") => format!("did you mean '{near}'?"),
            (None, Some(near)) => format!(r#"rename it, as in "{near}" AS "{name}""#),
            (None, None) if option == "rating_col" && names.len() == 2 => {
                "for pairs with no rating, set feedback_type = 'implicit'".to_owned()
            }
            (None, None) => format!(r#"name one AS "{name}". A CSV file needs its header on the first line."#),
        };
        plan_datafusion_err!("the input has no column '{name}' ({option}), only '{}': {advice}", names.join("', '"))
    })
}

/// A column of ids, with any dictionary unpacked.
pub(in crate::als) fn id_column(schema: &DFSchema, place: usize) -> Result<Expr> {
    let (column, field) = (Expr::Column(Column::from(schema.qualified_field(place))), schema.field(place));
    match value_type(field) {
        // A file with a header and no rows has columns of no type.
        DataType::Null => Ok(cast(column, DataType::Int64)),
        id if !id.is_integer() && !id.is_string() => {
            plan_err!(
                "column '{}' holds {id}, and ids are integers or strings: CAST it to BIGINT or VARCHAR",
                field.name()
            )
        }
        id if id == field.data_type() => Ok(column),
        id => Ok(cast(column, id.clone())),
    }
}

fn rating_column(schema: &DFSchema, place: usize) -> Result<Expr> {
    let (column, field) = (Expr::Column(Column::from(schema.qualified_field(place))), schema.field(place));
    match value_type(field) {
        text if text.is_string() => Ok(try_cast(btrim(vec![column]), DataType::Float32)),
        number if number.is_numeric() || matches!(number, DataType::Boolean | DataType::Null) => {
            Ok(cast(column, DataType::Float32))
        }
        other => plan_err!("column '{}' holds {other}, and ratings are numbers", field.name()),
    }
}

fn value_type(field: &Field) -> &DataType {
    match field.data_type() {
        DataType::Dictionary(_, values) => values,
        plain => plain,
    }
}
