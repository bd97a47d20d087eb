//! Taking a keyed CTE apart, and making a query of each of its terms.

use std::collections::HashSet;
use std::ops::ControlFlow;

use datafusion::common::{Result, TableReference, plan_err};
use datafusion::sql::sqlparser::ast::{
    Expr, FunctionArg, FunctionArgExpr, Ident, Query, SelectItem, SetExpr, SetOperator, SetQuantifier, TableAlias,
    TableFactor, Value, VisitMut, VisitorMut,
};
use datafusion::sql::sqlparser::dialect::GenericDialect;
use datafusion::sql::sqlparser::parser::Parser;
use datafusion::sql::sqlparser::tokenizer::Token;

/// The table function that a keyed CTE is rewritten to.
pub(super) const LOOP_FUNCTION: &str = "USING KEY";
/// The table function through which a step reads its loop's tables.
const TABLE_FUNCTION: &str = "USING KEY table";
const WHOLE_STATE_SCHEMA: &str = "recurring";

pub(super) struct KeyedCte {
    pub(super) name: Ident,
    pub(super) columns: Vec<Ident>,
    pub(super) key: Vec<SelectItem>,
    pub(super) is_union_all: bool,
    /// Its `WITH` clause serves both terms.
    query: Query,
    anchor: SetExpr,
    step: SetExpr,
}

impl KeyedCte {
    /// The CTE that `relation` was rewritten from, if it was.
    pub(super) fn of(relation: &TableFactor) -> Result<Option<Self>> {
        let Some(Expr::Subquery(call)) = argument_of(relation, LOOP_FUNCTION) else { return Ok(None) };
        let (Some(cte), Some(key)) = (call.with.as_ref().and_then(|it| it.cte_tables.first()), call.body.as_select())
        else {
            return plan_err!("USING KEY takes a list of columns and aggregates");
        };
        let (name, mut query) = (&cte.alias.name, &*cte.query);
        while let SetExpr::Query(inner) = &*query.body
            && query.with.is_none()
            && !has_tail(query)
        {
            query = inner;
        }
        if has_tail(query) {
            return plan_err!(
                "{name} cannot have an ORDER BY or LIMIT of its own: put it in parentheses with one term"
            );
        }
        let SetExpr::SetOperation { op: SetOperator::Union, set_quantifier, left, right } = &*query.body else {
            return plan_err!(
                "{name} has USING KEY, so its query must be two terms with UNION or UNION ALL between them"
            );
        };
        let is_union_all = match set_quantifier {
            SetQuantifier::All => true,
            SetQuantifier::None | SetQuantifier::Distinct => false,
            other => return plan_err!("the terms of {name} are matched by position, so it cannot have UNION {other}"),
        };
        Ok(Some(Self {
            name: name.clone(),
            columns: cte.alias.columns.iter().map(|column| column.name.clone()).collect(),
            key: key.projection.clone(),
            is_union_all,
            query: query.clone(),
            anchor: with_distinct_names(left, cte.alias.columns.is_empty()),
            step: with_distinct_names(right, false),
        }))
    }

    pub(super) fn anchor(&self) -> Query {
        Query { body: Box::new(self.anchor.clone()), ..self.query.clone() }
    }

    /// The step, under CTEs that bind `name` and `recurring.name` to the tables at two positions.
    /// DataFusion looks a CTE up by a table's whole name, so a CTE can be called `recurring.name`.
    pub(super) fn step(
        &self,
        name: &str,
        frontier: usize,
        whole: usize,
        normalize: &dyn Fn(Ident) -> String,
    ) -> Result<Query> {
        let mut step = Query { body: Box::new(self.step.clone()), ..self.query.clone() };
        let _ = step.visit(&mut AliasWholeState { name, normalize });

        let keyword = Token::make_keyword;
        let binding = |name: &str, position: usize| {
            let (name, function) = (Token::make_word(name, Some('"')), Token::make_word(TABLE_FUNCTION, Some('"')));
            let select = [name, keyword("AS"), Token::LParen, keyword("SELECT"), Token::Mul, keyword("FROM"), function];
            select.into_iter().chain([
                Token::LParen,
                Token::Number(position.to_string(), false),
                Token::RParen,
                Token::RParen,
            ])
        };
        let mut tokens = vec![keyword("WITH")];
        tokens.extend(binding(name, frontier).chain([Token::Comma]));
        tokens.extend(binding(&TableReference::partial(WHOLE_STATE_SCHEMA, name).to_string(), whole));
        tokens.extend([keyword("SELECT"), keyword("NULL")]);
        let bindings = Parser::new(&GenericDialect).with_tokens(tokens).parse_query()?;
        Ok(Query { body: Box::new(SetExpr::Query(Box::new(step))), ..*bindings })
    }
}

/// The position of the loop's table that `relation` stands for.
pub(super) fn table_position(relation: &TableFactor) -> Option<usize> {
    let Expr::Value(value) = argument_of(relation, TABLE_FUNCTION)? else { return None };
    let Value::Number(position, _) = &value.value else { return None };
    position.parse().ok()
}

fn argument_of<'a>(relation: &'a TableFactor, function: &str) -> Option<&'a Expr> {
    let TableFactor::Table { name, args: Some(arguments), .. } = relation else { return None };
    match (&name.0[..], &arguments.args[..]) {
        ([name], [FunctionArg::Unnamed(FunctionArgExpr::Expr(argument))]) if name.as_ident()?.value == function => {
            Some(argument)
        }
        _ => None,
    }
}

fn has_tail(query: &Query) -> bool {
    query.order_by.is_some()
        || query.limit_clause.is_some()
        || query.fetch.is_some()
        || !query.pipe_operators.is_empty()
}

/// DataFusion wants each column of a query to have a name of its own, which `SELECT src, src` and
/// `SELECT 0, 0` do not give. A CTE matches its columns by position, so any name will do.
fn with_distinct_names(term: &SetExpr, names_the_cte: bool) -> SetExpr {
    let mut term = term.clone();
    name_columns(&mut term, names_the_cte);
    term
}

fn name_columns(term: &mut SetExpr, names_the_cte: bool) {
    let items = match term {
        SetExpr::Select(select) => &mut select.projection,
        SetExpr::Query(query) => return name_columns(&mut query.body, names_the_cte),
        SetExpr::SetOperation {
            left,
            right,
            set_quantifier: SetQuantifier::All | SetQuantifier::Distinct | SetQuantifier::None,
            ..
        } => {
            name_columns(left, names_the_cte);
            return name_columns(right, false);
        }
        _ => return,
    };
    let has_wildcard =
        items.iter().any(|item| matches!(item, SelectItem::Wildcard(_) | SelectItem::QualifiedWildcard(..)));
    let aliases = items.iter().filter_map(|item| match item {
        SelectItem::ExprWithAlias { alias, .. } => Some(alias.value.to_lowercase()),
        _ => None,
    });
    let mut taken: HashSet<_> = aliases.collect();
    for (position, item) in items.iter_mut().enumerate() {
        let SelectItem::UnnamedExpr(expr) = item else { continue };
        let column = match &*expr {
            Expr::Identifier(column) => Some(column),
            Expr::CompoundIdentifier(parts) => parts.last(),
            _ => None,
        };
        // A wildcard may bring any name, so beside one, a column keeps its own only if it needs it.
        if !column.is_some_and(|column| (names_the_cte || !has_wildcard) && taken.insert(column.value.to_lowercase())) {
            let alias = Ident::with_quote('"', format!("column {}", position + 1));
            *item = SelectItem::ExprWithAlias { expr: expr.clone(), alias };
        }
    }
}

/// Lets the columns of `recurring.t` be written `t.column`, as those of any other `schema.t` can.
struct AliasWholeState<'a> {
    name: &'a str,
    normalize: &'a dyn Fn(Ident) -> String,
}

impl VisitorMut for AliasWholeState<'_> {
    type Break = ();

    fn pre_visit_table_factor(&mut self, relation: &mut TableFactor) -> ControlFlow<()> {
        if let TableFactor::Table { name, alias: alias @ None, args: None, .. } = relation
            && let [Some(schema), Some(table)] = name.0.iter().map(|part| part.as_ident()).collect::<Vec<_>>()[..]
            && (self.normalize)(schema.clone()) == WHOLE_STATE_SCHEMA
            && (self.normalize)(table.clone()) == self.name
        {
            *alias = Some(TableAlias { explicit: true, name: table.clone(), columns: Vec::new(), at: None });
        }
        ControlFlow::Continue(())
    }
}
